"""Resolving an `EnvConfig`, and making its envs."""

import contextlib
import dataclasses
import functools
import inspect
import logging
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import torch
from gymnasium.envs.registration import EnvSpec

from fulmen.envs.atari import AtariEnvs, AtariGame
from fulmen.envs.base import Envs, StepBuffers, allocate_step_buffers
from fulmen.envs.batched import BatchedEnvs
from fulmen.envs.call_log import CallLog
from fulmen.envs.closing import close_envs_or_warn
from fulmen.envs.config import DEFAULT_MASK_METHOD, EnvConfig, check_argument_names, parse_time_limit
from fulmen.envs.duck_typed import is_duck_typed_vector_env
from fulmen.envs.env_object import EnvObject, capture_env
from fulmen.envs.frame_stack import make_stacked_spaces
from fulmen.envs.generators import EnvGenerators
from fulmen.envs.native import choose_native_vectorization, convert_to_vector_env
from fulmen.envs.old_gym import make_old_gym_error, refuse_old_gym_errors, reset_and_check_api
from fulmen.envs.parallel import ParallelEnvs
from fulmen.envs.registry import get_creator, get_env_family, get_portable_spec, get_spec, resolve_id
from fulmen.envs.running_statistics import find_running_statistics
from fulmen.envs.seeding import seed_construction, unshare_spaces
from fulmen.envs.serial import SerialEnvs, check_env_not_in_use
from fulmen.envs.simulator import Simulator, is_simulator_config
from fulmen.envs.simulator_view import SimulatorView
from fulmen.envs.tensor_env import TensorEnv, make_gymnasium_view
from fulmen.envs.tensor_envs import TensorEnvs
from fulmen.envs.tensor_source import (
    choose_tensor_vectorization,
    get_tensor_env_name,
    is_tensor_source,
    make_tensor_env,
)
from fulmen.envs.vector import VectorEnvs
from fulmen.envs.vector_api import check_reset_options
from fulmen.envs.worker import ForkSafety
from fulmen.envs.wrappers import DefaultResetOptions, FallbackTimeLimit, MaskFromMethod, find_wrapper
from fulmen.errors import UsageError, format_install_hint, import_extra
from fulmen.runtime.randomness import fork_rng
from fulmen.spaces import MASK, Spaces

log = logging.getLogger(__name__)

_PROBE_ENV_COUNT = 7  # unlike the length of most other axes, so that a wrong shape does not broadcast
_BYTES_PER_ENV = 16_000
_BYTES_PER_ALE_GAME = 1_000_000


def resolve_env_config(config: EnvConfig, num_envs: int) -> EnvConfig:
    """Resolve `config.id`, and replace each setting that is None by its default. `num_envs` is one such default."""
    source = convert_to_vector_env(config.id, "The env") if is_duck_typed_vector_env(config.id) else config.id
    if isinstance(source, str):
        source = resolve_id(source)
    elif isinstance(source, gym.vector.VectorEnv):
        _check_vector_env_settings(source, config)
        num_envs = source.num_envs
    elif isinstance(source, gym.Env):
        source = capture_env(source)
        num_envs = num_envs if source.template else 1
        if (config.num_envs or num_envs) == 1 and config.vectorization in (None, "sync"):
            source = dataclasses.replace(source, is_borrowed=True)
    elif not (callable(source) or isinstance(source, TensorEnv)):
        raise _make_type_error(source, "an id, an env, a function that makes one or a vector env")
    if isinstance(source, EnvObject):
        _check_env_object_settings(source, config)
    is_atari = get_env_family(source) == "atari"
    if config.sticky_actions is not None and not is_atari:
        raise UsageError("env.sticky_actions is for ALE games only.")
    defaults = {
        "num_envs": num_envs,
        "vectorization": _choose_vectorization(source, config),
        "frame_stack": 4 if is_atari else 1,
        "clip_rewards": is_atari,
        "life_loss": is_atari,
    }
    unset: dict[str, Any] = {name: value for name, value in defaults.items() if getattr(config, name) is None}
    return dataclasses.replace(config, id=source, **unset)


def _choose_vectorization(source: object, config: EnvConfig) -> str | None:
    """Return `env.vectorization` or its default, and refuse the settings that it cannot apply."""
    if isinstance(source, gym.vector.VectorEnv):  # the id under which its run is saved gets that id's own default
        return config.vectorization
    if is_tensor_source(source):
        vectorization = choose_tensor_vectorization(get_tensor_env_name(source), config)
    elif isinstance(source, EnvObject) or get_env_family(source) == "atari":  # ALE's games always step as one batch
        if config.vectorization == "native":
            raise UsageError("env.vectorization=native does not apply to an env object or an ALE game. Remove it.")
        vectorization = config.vectorization or "sync"
    else:
        vectorization = choose_native_vectorization(source, config)
    if config.randomize_episode_ages is True and vectorization != "native":
        raise UsageError("env.randomize_episode_ages needs a TensorEnv or a simulator, with env.vectorization=native.")
    return vectorization


def _make_type_error(env: object, expected: str) -> UsageError:
    message = f"The env should be {expected}, but is {env!r:.80}."
    return make_old_gym_error(message) if hasattr(env, "step") else UsageError(message)


def _check_vector_env_settings(vector_env: gym.vector.VectorEnv[Any, Any, Any], config: EnvConfig) -> None:
    neutral_values = {"kwargs": {}, "wrappers": (), "frame_stack": 1, "num_envs": vector_env.num_envs}
    for key, neutral_value in neutral_values.items():
        if (value := getattr(config, key)) not in (None, neutral_value):
            raise UsageError(
                f"env.{key}={value!r} cannot be applied to an existing gymnasium.vector.VectorEnv "
                f"(num_envs={vector_env.num_envs}). Remove env.{key}, or pass an env id or a factory function."
            )
    check_reset_options(vector_env, config)


def _check_env_object_settings(source: EnvObject, config: EnvConfig) -> None:
    if config.kwargs:
        raise UsageError(
            f"The constructor arguments {', '.join(config.kwargs)} cannot be applied to an existing env. Remove "
            "env.kwargs and eval.env_kwargs, or pass an env id or a factory function."
        )
    if config.num_envs not in (None, 1):
        source.check_env_copyable(f"num_envs={config.num_envs}")
    if config.vectorization == "async":
        source.check_env_copyable(f"vectorization={config.vectorization}")


def is_batched(config: EnvConfig) -> bool:
    """Whether a resolved config names a `TensorEnv` that steps as one batch, and so needs `make_batched_envs`."""
    return config.vectorization == "native" and not is_simulator_config(config)


def has_tensor_time_limit(config: EnvConfig) -> bool:
    """Whether a resolved config names a batched `TensorEnv` that has `max_episode_steps`."""
    if not (is_batched(config) and is_tensor_source(config.id)):
        return False
    with fork_rng():
        return bool(make_tensor_env(config).max_episode_steps)


def make_env_group(
    config: EnvConfig, spaces: Spaces, device: torch.device, call_log: CallLog | None = None
) -> Envs | BatchedEnvs:
    """`make_batched_envs` or `make_envs`, whichever `config` needs."""
    if is_batched(config):
        return make_batched_envs(config, spaces, device, call_log)
    return make_envs(config, spaces, call_log)


def make_batched_envs(
    config: EnvConfig, spaces: Spaces, device: torch.device, call_log: CallLog | None = None
) -> BatchedEnvs:
    """`make_envs`, for a config that `is_batched`. `device` is the learner's."""
    make_env, name = functools.partial(make_tensor_env, config), get_tensor_env_name(config.id)
    return TensorEnvs(make_env, name, config, spaces, device, call_log or CallLog(config))


def make_envs(config: EnvConfig, spaces: Spaces, call_log: CallLog | None = None) -> Envs:
    """Make the adapter for a resolved config. Its envs get the calls in `call_log`, and add theirs to it.

    For `env.vectorization=native` these are single-env views. `Simulator.make_envs` steps the batch.
    """
    assert config.num_envs is not None
    call_log = call_log or CallLog(config)
    if isinstance(config.id, gym.vector.VectorEnv):
        return VectorEnvs(config.id, config, spaces, call_log)
    if get_env_family(config.id) == "atari":
        return AtariEnvs(config, spaces, call_log)
    make_group = functools.partial(_make_serial_envs, config, get_portable_spec(config.id), spaces)
    if config.vectorization == "async":
        return ParallelEnvs(make_group, spaces, config.num_envs, call_log)
    return make_group(allocate_step_buffers(spaces, config.num_envs), call_log)


def _make_serial_envs(
    config: EnvConfig, spec: EnvSpec | None, spaces: Spaces, step_buffers: StepBuffers, call_log: CallLog | None = None
) -> SerialEnvs:
    if spec:
        gym.registry.setdefault(spec.id, spec)
    return SerialEnvs(functools.partial(make_env, config), config, spaces, step_buffers, call_log or CallLog(config))


def make_env(config: EnvConfig, seed: int = 0, fallback_limit: int | None = None) -> gym.Env[Any, Any]:
    """`seed` is for the generators that the constructors create. An env with no time limit gets `fallback_limit`."""
    if get_env_family(config.id) == "atari":
        return AtariGame(config)
    with seed_construction(get_creator(config.id), seed):
        env = _make_unwrapped_env(config)
        if isinstance(env, gym.vector.VectorEnv) or is_duck_typed_vector_env(env):
            raise UsageError(
                f"An env factory must return one env, but returned {env!r:.80}. Pass the vector env itself, or give "
                "the factory a parameter num_envs and use env.vectorization=native."
            )
        if not isinstance(env, gym.Env):
            raise _make_type_error(env, "a gymnasium.Env")
        check_env_not_in_use(env)
        for wrapper in () if isinstance(env, SimulatorView) else config.wrappers:
            env = wrapper(env)
    unshare_spaces(env)
    if config.frame_stack and config.frame_stack > 1:
        env = gym.wrappers.FrameStackObservation(env, config.frame_stack)
    if config.mask_method and env.has_wrapper_attr(config.mask_method):
        if callable(env.get_wrapper_attr(config.mask_method)):
            env = MaskFromMethod(env, config.mask_method)
    elif config.mask_method not in (None, DEFAULT_MASK_METHOD):
        raise UsageError(f"env.mask_method={config.mask_method} is not a method of the env or of its wrappers.")
    if config.reset_options:
        env = DefaultResetOptions(env, config.reset_options)
    if fallback_limit and not _has_time_limit(env):
        env = FallbackTimeLimit(env, fallback_limit)
    return env


def _make_unwrapped_env(config: EnvConfig) -> Any:
    if is_tensor_source(config.id):
        return make_gymnasium_view(make_tensor_env(config), config.kwargs.get("render_mode"))
    if is_simulator_config(config):
        return SimulatorView(config)
    if isinstance(config.id, str):
        return _make_registered_env(config.id, config.kwargs)
    env = config.id(**config.kwargs)
    if isinstance(env, TensorEnv):
        raise UsageError(
            f"The env factory returned a {type(env).__name__}, which is a TensorEnv. Pass that class, a "
            "functools.partial of it or the object itself, so that its envs are stepped as one batch."
        )
    return env


def _has_time_limit(env: gym.Env[Any, Any]) -> bool:
    return isinstance(env.unwrapped, AtariGame) or find_wrapper(env, gym.wrappers.TimeLimit) is not None


class EnvDescription(NamedTuple):
    spaces: Spaces
    running_statistics: tuple[str, ...] = ()
    """The names of the env's wrappers that keep running statistics."""


def probe_spaces(config: EnvConfig) -> Spaces:
    return inspect_env(config).spaces


def inspect_env(config: EnvConfig) -> EnvDescription:
    """Make and reset one env, to read its spaces, its wrappers and whether it gives masks."""
    make_spaces = functools.partial(Spaces, obs_keys=config.obs_keys)
    if is_simulator_config(config):
        with contextlib.closing(Simulator(config)) as simulator:
            return EnvDescription(simulator.spaces, simulator.running_statistics)
    if is_batched(config):
        tensor_env = make_tensor_env(config)
        spaces = make_stacked_spaces(tensor_env.observation_space, tensor_env.action_space, config)
        with fork_rng(), torch.no_grad():  # one step, so that a wrong shape or dtype is refused now
            envs = make_batched_envs(
                dataclasses.replace(config, num_envs=_PROBE_ENV_COUNT), spaces, torch.device("cpu")
            )
            envs.reset([0])
            if config.randomize_episode_ages is True:
                envs.randomize_episode_ages()
            envs.find_untraceable_cause()
        return EnvDescription(spaces)
    if get_env_family(config.id) == "atari":
        with AtariGame(config) as game:
            return EnvDescription(make_spaces(game.observation_space, game.action_space, frame_stack=game.stack_size))
    with ForkSafety.monitor_env_code(), EnvGenerators(1) as generators, contextlib.ExitStack() as stack:
        generators.seed_env(0, 0)
        env = make_env(config)
        stack.callback(close_envs_or_warn, env.close)
        if find_wrapper(env, gym.wrappers.Autoreset):
            raise UsageError("Fulmen resets envs itself. Remove the Autoreset wrapper, which adds false transitions.")
        make_spaces(env.observation_space, env.action_space)  # refuse a space before running any of the env
        obs, info = reset_and_check_api(env, seed=0)
        stack_size = get_stack_size(env)
        spaces = make_spaces(env.observation_space, env.action_space, mask_in_info=MASK in info, frame_stack=stack_size)
        spaces.write_observation(spaces.allocate_arrays(1), 0, obs, info)
        return EnvDescription(spaces, find_running_statistics(env))


def get_stack_size(env: gym.Env[Any, Any]) -> int:
    stacking_layer = find_wrapper(env, gym.wrappers.FrameStackObservation) or find_wrapper(env, AtariGame)
    return int(stacking_layer.stack_size) if stacking_layer else 1


def estimate_bytes_per_env(config: EnvConfig, spaces: Spaces) -> int:
    """Return a lower bound on the memory that one env and Fulmen's arrays for it take."""
    obs_bytes = sum(part.size * part.dtype.itemsize for part in spaces.stored_parts)
    if is_simulator_config(config) or is_batched(config):
        return 2 * obs_bytes
    return 3 * obs_bytes + (_BYTES_PER_ALE_GAME if get_env_family(config.id) == "atari" else _BYTES_PER_ENV)


def _make_registered_env(env_id: str, kwargs: Mapping[str, Any]) -> gym.Env[Any, Any]:
    spec, family = get_spec(env_id), get_env_family(env_id)
    if "max_episode_steps" in kwargs:
        kwargs = {**kwargs, "max_episode_steps": parse_time_limit(kwargs["max_episode_steps"])}
    if family == "mujoco":  # otherwise MuJoCo appends its warnings to a file in the working directory
        import_extra("mujoco", extra="mujoco").set_mju_user_warning(log.debug)
    try:
        _check_arguments(spec, kwargs)
        with warnings.catch_warnings(), refuse_old_gym_errors():
            warnings.filterwarnings("ignore", message=".*is out of date")
            # `inspect_env` and `Spaces` do the checks. Gymnasium's would refuse an `info` of None.
            return gym.make(spec.id, **{"disable_env_checker": True, **kwargs})
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        module = spec.entry_point if isinstance(spec.entry_point, str) else getattr(spec.entry_point, "__module__", "")
        if not module.startswith(("gymnasium.", "shimmy.")):
            raise
        raise UsageError(f"{spec.id} cannot be made here. {format_install_hint(family) if family else error}") from None


def _check_arguments(spec: EnvSpec, kwargs: Mapping[str, Any]) -> None:
    creator: Any = spec.entry_point
    creator = gym.envs.registration.load_env_creator(creator) if isinstance(creator, str) else creator
    if kwargs and creator is not None:
        parameters = inspect.signature(creator).parameters
        check_argument_names(spec.id, kwargs, parameters, ["max_episode_steps", "disable_env_checker"])
