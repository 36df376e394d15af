"""What a Gymnasium vector env offers besides `reset` and `step`, by the conventions of Gymnasium and of simulators."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv

from fulmen.envs.call_log import MethodCall
from fulmen.envs.config import EnvConfig
from fulmen.envs.wrappers import check_has_method, find_attribute_owner
from fulmen.errors import UsageError
from fulmen.functional.tree import map_leaves

type AnyVectorEnv = VectorEnv[Any, Any, Any]


def get_vector_env_name(vector_env: AnyVectorEnv) -> str:
    return str(getattr(vector_env.spec, "id", type(vector_env.unwrapped).__name__))


def get_autoreset_mode(vector_env: AnyVectorEnv) -> AutoresetMode:
    """Prefer the attribute to the metadata: vector envs of one env class share, and overwrite, its metadata."""
    declared_mode = vector_env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    return AutoresetMode(getattr(vector_env.unwrapped, "autoreset_mode", declared_mode))


def check_reset_options(vector_env: AnyVectorEnv, config: EnvConfig) -> None:
    if config.reset_options and get_autoreset_mode(vector_env) is not AutoresetMode.DISABLED:
        raise UsageError(
            "env.reset_options would not reach the resets that a vector env makes itself. Construct it with "
            "autoreset_mode=gymnasium.vector.AutoresetMode.DISABLED, or pass an id or a factory of a single env."
        )


def has_sub_envs(vector_env: AnyVectorEnv) -> bool:
    return isinstance(vector_env.unwrapped, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv)


def get_final_observations(info: Mapping[str, Any]) -> Any:
    """Return the last observations of a same-step reset, or None. ManiSkill uses the key of Gymnasium 0.29."""
    return info["final_obs"] if "final_obs" in info else info.get("final_observation")


def describe_missing_final_observations(env_name: str) -> str:
    return (
        f'{env_name} gives no last observation in info["final_obs"]. As a fallback, a time limit is bootstrapped from '
        "the step's own observation, as in rsl_rl."
    )


def select_env_row(batch: Any, env_index: int, space: gym.Space[Any]) -> Any:
    """Return one env's observation, a member of `space`, from a batch or from a sequence with one item per env."""
    if isinstance(space, gym.spaces.Dict) and isinstance(batch, Mapping):
        return {key: select_env_row(batch[key], env_index, child) for key, child in space.items() if key in batch}
    if isinstance(space, gym.spaces.Tuple) and isinstance(batch, tuple):
        return tuple(select_env_row(rows, env_index, child) for rows, child in zip(batch, space, strict=True))
    return batch[env_index]


def get_time_limit(vector_env: AnyVectorEnv) -> int | None:
    """Return the number of steps at which the env truncates an episode, if it declares one."""
    for name in ("max_episode_length", "max_episode_steps"):
        if limit := getattr(find_attribute_owner(vector_env, name), name, None):
            return int(limit)
    return getattr(vector_env.spec, "max_episode_steps", None)


def find_age_randomizer(vector_env: AnyVectorEnv) -> Callable[[], object] | None:
    """Return a function that gives the running episodes random ages, or None if the env does not support that."""
    if owner := find_attribute_owner(vector_env, "randomize_episode_ages"):
        return owner.randomize_episode_ages
    buffer_owner, time_limit = find_attribute_owner(vector_env, "episode_length_buf"), get_time_limit(vector_env)
    if buffer_owner is None or time_limit is None:
        return None
    return lambda: buffer_owner.episode_length_buf.random_(time_limit)


def randomize_vector_episode_ages(vector_env: AnyVectorEnv) -> None:
    if (randomize_ages := find_age_randomizer(vector_env)) is None:
        raise UsageError(
            f"env.randomize_episode_ages needs episode_length_buf and max_episode_length, or a method "
            f"randomize_episode_ages, but {get_vector_env_name(vector_env)} has neither. Set it to false."
        )
    randomize_ages()


def get_vector_env_state(vector_env: AnyVectorEnv) -> Any:
    """Return a copy of what the env carries from one episode to the next, such as a curriculum, or None."""

    def copy_leaf(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.detach().clone()
        return leaf.copy() if isinstance(leaf, np.ndarray | list) else leaf

    owner = find_attribute_owner(vector_env, "load_state_dict")
    return map_leaves(copy_leaf, owner.state_dict()) if hasattr(owner, "state_dict") else None


def load_vector_env_state(vector_env: AnyVectorEnv, state: Any) -> None:
    if state is not None and (owner := find_attribute_owner(vector_env, "load_state_dict")):
        owner.load_state_dict(state)


def check_vector_method(vector_env: AnyVectorEnv, name: str) -> None:
    if not _has_sub_env_attribute(vector_env, name):
        check_has_method(vector_env, name)


def call_vector_method(vector_env: AnyVectorEnv, call: MethodCall) -> list[Any]:
    """A method of the vector env itself, as a batched simulator has, is called once and gives one result."""
    unwrapped: Any = vector_env.unwrapped
    if _has_sub_env_attribute(vector_env, call.name):
        return list(unwrapped.call(call.name, *call.args, **call.kwargs))
    return [getattr(find_attribute_owner(vector_env, call.name), call.name)(*call.args, **call.kwargs)]


def find_mask_function(vector_env: AnyVectorEnv, name: str | None) -> Callable[[], Any] | None:
    """Return a function that gives one mask per env, from the method `name` of the vector env or of its sub-envs."""
    if name is None:
        return None
    method: Callable[[], Any] | None = getattr(find_attribute_owner(vector_env, name), name, None)
    if callable(method):
        return method
    unwrapped: Any = vector_env.unwrapped
    return functools.partial(unwrapped.call, name) if _has_sub_env_attribute(vector_env, name) else None


def _has_sub_env_attribute(vector_env: AnyVectorEnv, name: str) -> bool:
    unwrapped: Any = vector_env.unwrapped
    return has_sub_envs(vector_env) and all(unwrapped.call("has_wrapper_attr", name))
