"""One instance of a vector env, which serves both the inspection of its spaces and the steps."""

import contextlib
import copy
import dataclasses
import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import torch
from gymnasium.vector import VectorEnv

from fulmen.envs.call_log import CallLog
from fulmen.envs.closing import close_envs_or_warn
from fulmen.envs.config import EnvConfig
from fulmen.envs.duck_typed import is_from_package
from fulmen.envs.frame_stack import make_stacked_spaces
from fulmen.envs.generators import EnvGenerators
from fulmen.envs.isaac_lab import is_isaac_lab_spec
from fulmen.envs.native import get_source_name, make_vector_env
from fulmen.envs.registry import get_spec
from fulmen.envs.running_statistics import find_running_statistics
from fulmen.envs.seeding import seed_construction
from fulmen.envs.tensor_reader import TensorReader
from fulmen.envs.tensor_source import is_tensor_source
from fulmen.envs.tensor_vector import TensorVectorEnvs
from fulmen.envs.vector import VectorEnvs
from fulmen.envs.vector_api import (
    AnyVectorEnv,
    find_age_randomizer,
    find_mask_function,
    get_vector_env_name,
    randomize_vector_episode_ages,
)
from fulmen.envs.worker import ForkSafety
from fulmen.envs.wrappers import find_attribute_owner
from fulmen.errors import UsageError
from fulmen.seeds import Stream, derive_seed
from fulmen.spaces import MASK, Spaces

_constructed_names: set[str] = set()


class SimulatorPlacement(NamedTuple):
    """What a simulator's constructor needs to know of the run, before there is a Trainer."""

    device: torch.device
    seed: int
    """Seeds the global generators during construction, where simulators randomise their physical parameters."""

    @classmethod
    def from_environment(cls, seed: int = 0) -> Self:
        """Return this rank's GPU if there is one, by the variables that torchrun and Lightning set."""
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        device = torch.device("cuda", local_rank % gpu_count) if gpu_count else torch.device("cpu")
        return cls(device, derive_seed(seed, Stream.ENV, int(os.environ.get("RANK", local_rank))))


def is_simulator_config(config: EnvConfig) -> bool:
    """Whether a resolved config names a vector env that Fulmen steps but does not implement."""
    return isinstance(config.id, VectorEnv) or (config.vectorization == "native" and not is_tensor_source(config.id))


class Simulator:
    """Constructs the vector env of `config` and resets it once. A vector env object is used as it is, and stays open.

    `device` is that of the env's observations, or None if they are not tensors. `is_single_instance` is true if the
    process may be unable to construct the env again.
    """

    def __init__(self, config: EnvConfig, placement: SimulatorPlacement | None = None) -> None:
        self.config, self.placement = config, placement or SimulatorPlacement.from_environment()
        self.is_borrowed = isinstance(config.id, VectorEnv)
        self._vector_env: AnyVectorEnv | None = config.id if self.is_borrowed else None
        self._finalizer: weakref.finalize[Any, Any] | None = None
        self.name = get_vector_env_name(self.vector_env)
        is_isaac_lab_id = isinstance(config.id, str) and is_isaac_lab_spec(get_spec(config.id))
        is_isaac_lab = is_isaac_lab_id or is_from_package(self.vector_env.unwrapped, "isaaclab")
        self.is_single_instance = self.is_borrowed or is_isaac_lab
        try:
            self.spaces, self.device = self._inspect_env()
        except BaseException:
            self.close()
            raise
        self.running_statistics = find_running_statistics(self.vector_env)

    @property
    def vector_env(self) -> AnyVectorEnv:
        """After `close`, this constructs the env again."""
        if self._vector_env is None:
            self._vector_env = self._construct_env()
            self._finalizer = weakref.finalize(self, close_envs_or_warn, self._vector_env.close)
        return self._vector_env

    def _construct_env(self) -> AnyVectorEnv:
        name = get_source_name(self.config.id)
        try:
            with self._run_env_code(self.placement.seed), seed_construction(None, self.placement.seed):
                vector_env = make_vector_env(self.config, self.placement.device)
        except Exception as error:
            if name in _constructed_names and not isinstance(error, UsageError):
                error.add_note(
                    f"This process has constructed {name} before, and it may allow only one instance. eval.env_kwargs, "
                    "eval.video and each further job of a sweep need another: remove the setting, or run each job as "
                    "a command of its own."
                )
            raise
        _constructed_names.add(name)
        return vector_env

    @property
    def is_array_env_object(self) -> bool:
        """Whether this is a user's vector env of arrays, whose episodes an evaluation never interrupts."""
        return self.is_borrowed and self.device is None

    @property
    def can_randomize_episode_ages(self) -> bool:
        return self.device is not None and find_age_randomizer(self.vector_env) is not None

    @contextlib.contextmanager
    def _run_env_code(self, seed: int) -> Iterator[None]:
        device = self.placement.device
        use_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
        with use_device, ForkSafety.monitor_env_code(), EnvGenerators(1) as generators:
            generators.seed_env(0, seed)
            yield

    def _inspect_env(self) -> tuple[Spaces, torch.device | None]:
        env, config = self.vector_env, self.config
        with self._run_env_code(seed=0):
            outputs = env.reset(seed=0, options=copy.deepcopy(config.reset_options) or None)
        if not (isinstance(outputs, tuple) and len(outputs) == 2 and isinstance(outputs[1], Mapping | None)):
            raise UsageError(f"The reset of {self.name} must return (obs, info), but returned {outputs!r:.80}.")
        obs, info = outputs
        has_mask = MASK in (info or {}) or find_mask_function(env, config.mask_method) is not None
        single_spaces = (env.single_observation_space, env.single_action_space)
        if (device := _find_tensor_device(obs)) is None:
            for key, neutral_value in {"frame_stack": 1, "randomize_episode_ages": False}.items():
                if getattr(config, key) not in (neutral_value, "auto"):
                    raise UsageError(f"env.{key} needs a vector env of tensors, but {self.name} returns arrays.")
        else:
            reader = TensorReader(self.name, make_stacked_spaces(*single_spaces, config), env.num_envs, device)
            reader.read_observation(obs)
            if config.life_loss:
                raise UsageError(f"env.life_loss has no effect on {self.name}, which returns tensors. Remove it.")
            if config.randomize_episode_ages is True:
                with self._run_env_code(seed=0):
                    randomize_vector_episode_ages(env)
        return make_stacked_spaces(*single_spaces, config, mask_in_info=has_mask), device

    def get_model_keys(self) -> dict[str, list[str]]:
        """Return the `actor_keys` and `critic_keys` that the env declares, if the run observes all of them."""
        owner = find_attribute_owner(self.vector_env, "actor_keys")
        keys = {name: list(getattr(owner, name, ())) for name in ("actor_keys", "critic_keys")}
        groups = {str(part.path[0]) for part in self.spaces.observed_parts if part.path}
        return keys if all(names and groups.issuperset(names) for names in keys.values()) else {}

    def make_envs(self, config: EnvConfig, spaces: Spaces, call_log: CallLog) -> VectorEnvs | TensorVectorEnvs:
        """Return an adapter that leaves the env open. `config` gives the options of its resets and of its logging."""
        if self._vector_env is None:
            call_log.applied_count = 0  # the new instance needs all logged calls
        config = dataclasses.replace(config, num_envs=self.vector_env.num_envs)
        if self.device is None:
            return VectorEnvs(self.vector_env, config, spaces, call_log)
        return TensorVectorEnvs(self.vector_env, config, spaces, self.device, call_log)

    def close(self) -> None:
        if self._finalizer:
            finalizer, self._finalizer, self._vector_env = self._finalizer, None, None
            finalizer()


def _find_tensor_device(obs: Any) -> torch.device | None:
    if isinstance(obs, torch.Tensor):
        return obs.device
    children = obs.values() if isinstance(obs, Mapping) else obs if isinstance(obs, tuple) else ()
    return next(filter(None, map(_find_tensor_device, children)), None)
