"""Recognising and constructing the vector env behind `env.vectorization=native`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import torch
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from fulmen.envs.config import EnvConfig, check_argument_names, parse_time_limit
from fulmen.envs.duck_typed import DuckTypedVectorEnv, is_from_package
from fulmen.envs.isaac_lab import is_isaac_lab_spec, make_isaac_lab_env
from fulmen.envs.mjlab_tasks import MjlabEnv
from fulmen.envs.registry import get_creator, get_spec
from fulmen.envs.tensor_env import is_tensor_env_class
from fulmen.envs.vector_api import AnyVectorEnv
from fulmen.envs.wrappers import iterate_layers
from fulmen.errors import UsageError


def get_source_name(source: Any) -> str:
    return source if isinstance(source, str) else getattr(get_creator(source), "__name__", type(source).__name__)


def choose_native_vectorization(source: Any, config: EnvConfig) -> str:
    """Return `env.vectorization` for an id or a factory. It defaults to `native` if there is no single env."""
    name, is_batched_only = get_source_name(source), _is_batched_only(source)
    if is_batched_only and config.vectorization in ("sync", "async") and not _has_single_form(source):
        raise UsageError(f"{name} steps its envs as one batch. Remove env.vectorization={config.vectorization}.")
    vectorization = config.vectorization or ("native" if is_batched_only else "sync")
    if vectorization != "native":
        return vectorization
    if not _can_be_batched(source):
        raise UsageError(
            f"env.vectorization=native needs an id with a vector_entry_point, or a function or class that takes "
            f"num_envs, and {name} is neither. Use env.vectorization=sync or async."
        )
    if "num_envs" in config.kwargs:
        raise UsageError(f"Fulmen passes num_envs to {name}. Set env.num_envs, and not env.kwargs.num_envs.")
    return vectorization


def _is_batched_only(source: Any) -> bool:
    if isinstance(source, str):
        spec = get_spec(source)
        # ManiSkill's `entry_point` gives a batch too, but one that does not reset itself.
        if spec.entry_point is None or is_isaac_lab_spec(spec) or _is_mani_skill_spec(spec):
            return True
    creator = _load_single_creator(source)
    if inspect.isclass(creator) and (issubclass(creator, VectorEnv) or getattr(creator, "is_vector_env", False)):
        return True
    return "num_envs" in _get_parameters(creator)


def _has_single_form(source: Any) -> bool:
    """Whether a source that takes `num_envs` may give a single env without it."""
    if isinstance(source, str) and (get_spec(source).entry_point is None or is_isaac_lab_spec(get_spec(source))):
        return False
    creator = _load_single_creator(source)
    parameter = _get_parameters(creator).get("num_envs")
    is_vector_class = inspect.isclass(creator) and issubclass(creator, VectorEnv)
    return not is_vector_class and (parameter is None or parameter.default is not parameter.empty)


def _can_be_batched(source: Any) -> bool:
    if isinstance(source, str) and (get_spec(source).vector_entry_point or is_isaac_lab_spec(get_spec(source))):
        return True
    return _has_parameter(_load_single_creator(source), "num_envs")


def _is_mani_skill_spec(spec: EnvSpec) -> bool:
    creator = getattr(spec.vector_entry_point, "func", spec.vector_entry_point)
    return str(getattr(creator, "__module__", "")).startswith("mani_skill.")


def _load_single_creator(source: Any) -> Any:
    """Gymnasium's and ALE's own modules are not imported for this, since their dependencies may be missing."""
    entry_point = get_spec(source).entry_point if isinstance(source, str) else None
    if isinstance(entry_point, str) and not entry_point.startswith(("gymnasium.", "ale_py.", "shimmy.")):
        return load_env_creator(entry_point)
    return get_creator(source)


def _get_parameters(creator: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(creator).parameters
    except (TypeError, ValueError):
        return {}


def accepts_argument(source: Any, name: str) -> bool:
    """Whether the function that makes the vector env of `source` can take the keyword argument `name`."""
    return _has_parameter(_find_vector_creator(source)[0], name)


def _has_parameter(creator: Any, name: str) -> bool:
    parameters = _get_parameters(creator)
    return name in parameters or any(item.kind is item.VAR_KEYWORD for item in parameters.values())


def _find_vector_creator(source: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Return the function and its registered arguments. `gymnasium.make_vec` would refuse ManiSkill's ids."""
    if not isinstance(source, str):
        return source, {}
    spec = get_spec(source)
    if is_isaac_lab_spec(spec):
        return functools.partial(make_isaac_lab_env, spec), {}
    creator: Any = spec.vector_entry_point or spec.entry_point
    time_limit = {"max_episode_steps": spec.max_episode_steps} if spec.max_episode_steps else {}
    return load_env_creator(creator) if isinstance(creator, str) else creator, time_limit | spec.kwargs


def make_vector_env(config: EnvConfig, device: torch.device) -> AnyVectorEnv:
    """Construct and wrap `config.num_envs` envs. A parameter `device` gets `device`, unless the user has set it."""
    name, (creator, kwargs) = get_source_name(config.id), _find_vector_creator(config.id)
    if is_tensor_env_class(creator):
        raise UsageError(f"{name} has a TensorEnv as its vector_entry_point. Register that class as its entry_point.")
    parameters = _get_parameters(creator)
    if "device" in parameters and "device" not in getattr(creator, "keywords", ()):
        kwargs.setdefault("device", str(device))
    kwargs |= {**config.kwargs, "num_envs": config.num_envs}
    if "max_episode_steps" in config.kwargs:
        kwargs["max_episode_steps"] = parse_time_limit(kwargs["max_episode_steps"])
    check_argument_names(name, kwargs, parameters, [])
    env = convert_to_vector_env(creator(**kwargs), name)
    if isinstance(config.id, str) and env.spec is None:
        layer = next(item for item in iterate_layers(env) if not isinstance(item, gym.vector.VectorWrapper))
        layer.spec = dataclasses.replace(get_spec(config.id), max_episode_steps=kwargs.get("max_episode_steps"))
    for wrapper in config.wrappers:
        wrapper_class = getattr(wrapper, "func", wrapper)
        if inspect.isclass(wrapper_class) and issubclass(wrapper_class, gym.Wrapper):
            env.close()
            raise UsageError(
                f"env.wrappers: {wrapper_class.__name__} wraps one env, but {name} is a vector env. Use a "
                "gymnasium.vector.VectorWrapper, such as those in gymnasium.wrappers.vector."
            )
        env = convert_to_vector_env(wrapper(env), f"A wrapper of {name}")
    if env.num_envs != config.num_envs:
        env.close()
        raise UsageError(f"{name} was given num_envs={config.num_envs}, but has num_envs={env.num_envs}.")
    return env


def convert_to_vector_env(env: Any, creator_name: str) -> AnyVectorEnv:
    if isinstance(env, VectorEnv):
        return env
    unwrapped = getattr(env, "unwrapped", env)
    if not (hasattr(unwrapped, "num_envs") and hasattr(env, "step")):
        raise UsageError(
            f"{creator_name} returned {env!r:.80}, which has no num_envs. env.vectorization=native needs a "
            "gymnasium.vector.VectorEnv; for single envs, use env.vectorization=sync."
        )
    return MjlabEnv(env) if is_from_package(unwrapped, "mjlab") else DuckTypedVectorEnv(env)
