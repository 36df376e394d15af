"""A Gymnasium vector env around a batched env that is not one, as the envs of Isaac Lab and mjlab are not."""

from typing import Any, override

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from fulmen.errors import UsageError

_CURRICULUM_COUNTER = "common_step_counter"  # Isaac Lab's and mjlab's curricula are functions of it


def is_duck_typed_vector_env(env: Any) -> bool:
    """Return whether `env` steps a batch, although it is not a `VectorEnv`."""
    if isinstance(env, VectorEnv | type) or not hasattr(env, "step"):
        return False
    unwrapped = getattr(env, "unwrapped", env)
    num_envs = getattr(unwrapped, "num_envs", None)
    if not isinstance(num_envs, int):
        return False
    return bool(getattr(unwrapped, "is_vector_env", num_envs > 1 and hasattr(unwrapped, "single_action_space")))


def is_from_package(value: Any, package: str) -> bool:
    """Return whether the class of `value` or one of its bases is defined in `package`, which need not be installed."""
    return any(base.__module__.partition(".")[0] == package for base in type(value).__mro__)


class DuckTypedVectorEnv(VectorEnv[Any, Any, Any]):
    """`env` has `num_envs`, `reset` and `step`, and resets in the same step unless its metadata says otherwise."""

    actor_keys: tuple[str, ...] = ()
    """With `critic_keys`, the observation groups that are the defaults of the same settings under `model`."""
    critic_keys: tuple[str, ...] = ()

    def __init__(self, env: Any) -> None:
        self.env, unwrapped = env, getattr(env, "unwrapped", env)
        if is_from_package(unwrapped, "mani_skill"):
            raise UsageError(
                f"{type(unwrapped).__name__} does not reset its finished envs. Wrap it in ManiSkillVectorEnv, from "
                "mani_skill.vector.wrappers.gymnasium."
            )
        self.num_envs = int(unwrapped.num_envs)
        self.single_observation_space = self._read_single_space("observation_space")
        self.single_action_space = self._read_single_space("action_space")
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, **getattr(env, "metadata", {})}
        self.spec, self.render_mode = getattr(unwrapped, "spec", None), getattr(env, "render_mode", None)
        self._has_finite_horizon = bool(getattr(getattr(unwrapped, "cfg", None), "is_finite_horizon", False))

    def _read_single_space(self, name: str) -> gym.Space[Any]:
        unwrapped = self.unwrapped
        for owner in (self.env, unwrapped):
            if (single_space := getattr(owner, f"single_{name}", None)) is not None:
                return _convert_space(single_space)
        if (space := _unbatch_space(_convert_space(getattr(self.env, name, None)), self.num_envs)) is None:
            raise UsageError(
                f"{type(unwrapped).__name__} has no single_{name}, and its {name} has no leading axis of "
                f"num_envs={self.num_envs}. Set single_{name} to the space of one env."
            )
        return space

    @property
    @override
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    @override
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.env.reset(seed=seed, **({"options": options} if options else {}))

    @override
    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        if not self._has_finite_horizon:
            return result
        obs, reward, terminated, truncated, info = result  # the time limit is part of such a task
        return obs, reward, terminated | truncated, truncated, info

    @override
    def render(self) -> Any:
        return self.env.render()

    def state_dict(self) -> dict[str, Any]:
        """Return the progress of the env's curriculum, and its own state if it has a `state_dict`."""
        unwrapped, state = self.unwrapped, {}
        if hasattr(unwrapped, _CURRICULUM_COUNTER):
            state["step_counter"] = int(getattr(unwrapped, _CURRICULUM_COUNTER))
        if hasattr(unwrapped, "state_dict") and hasattr(unwrapped, "load_state_dict"):
            return state | {"env": unwrapped.state_dict()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "step_counter" in state:
            setattr(self.unwrapped, _CURRICULUM_COUNTER, int(state["step_counter"]))
        if "env" in state:
            self.unwrapped.load_state_dict(state["env"])

    @override
    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def _convert_space(space: Any) -> Any:
    """mjlab has `Box` and `Dict` classes of its own."""
    if space is None or isinstance(space, gym.Space):
        return space
    if isinstance(children := getattr(space, "spaces", None), dict):
        return gym.spaces.Dict({key: _convert_space(child) for key, child in children.items()})
    if not all(hasattr(space, name) for name in ("low", "high", "shape")):
        raise UsageError(f"The env's space {space!r:.80} is not a gymnasium.Space.")
    dtype = np.dtype(getattr(space, "dtype", np.float32))
    low, high = (np.full(tuple(space.shape), bound, dtype) for bound in (space.low, space.high))
    return gym.spaces.Box(low, high, dtype=dtype.type)


def _unbatch_space(space: Any, num_envs: int) -> gym.Space[Any] | None:
    """Invert Gymnasium's `batch_space`, or return None if `space` is not one of its results."""
    if isinstance(space, gym.spaces.Dict):
        children: dict[str, Any] = {key: _unbatch_space(child, num_envs) for key, child in space.items()}
        return None if any(child is None for child in children.values()) else gym.spaces.Dict(children)
    if not isinstance(space, gym.spaces.Box | gym.spaces.MultiDiscrete) or space.shape[:1] != (num_envs,):
        return None
    if isinstance(space, gym.spaces.MultiDiscrete):
        return space[0]
    return gym.spaces.Box(space.low[0], space.high[0], space.shape[1:], np.dtype(space.dtype).type)
