"""Recognising a `TensorEnv` in a config, and constructing it."""

import copy
import functools
import inspect
import logging
from typing import Any

import gymnasium as gym

from fulmen.envs.config import EnvConfig, check_argument_names, parse_time_limit
from fulmen.envs.registry import get_creator, get_spec
from fulmen.envs.tensor_env import TensorEnv, is_tensor_env_class, use_construction_seed
from fulmen.errors import UsageError

log = logging.getLogger(__name__)


def is_tensor_source(source: object) -> bool:
    """Whether `source` is a `TensorEnv`, such a class, a `functools.partial` of one, or its id."""
    return isinstance(source, TensorEnv) or _get_tensor_class(source) is not None


def _get_tensor_class(source: object) -> type[TensorEnv] | None:
    creator = get_creator(source)
    creator = getattr(creator, "__self__", creator) if isinstance(source, str) else creator
    return creator if is_tensor_env_class(creator) else None


def get_tensor_env_name(source: object) -> str:
    if isinstance(source, str):
        return source
    return type(source).__name__ if isinstance(source, TensorEnv) else get_creator(source).__name__


def choose_tensor_vectorization(name: str, config: EnvConfig) -> str:
    """Return `env.vectorization`. Its default is `native`, unless wrappers need separate Gymnasium envs."""
    for key in ("reset_options", "life_loss"):
        if getattr(config, key):
            raise UsageError(f"env.{key} has no effect on {name}, which is a TensorEnv. Remove it.")
    if config.wrappers and config.vectorization == "native":
        raise UsageError(f"env.wrappers apply to separate Gymnasium envs. Pass env.vectorization=sync for {name}.")
    if config.wrappers and config.vectorization is None:
        log.warning(f"With env.wrappers, the envs of {name} are stepped one by one, which is much slower.")
    return config.vectorization or ("sync" if config.wrappers else "native")


def make_tensor_env(config: EnvConfig) -> TensorEnv:
    """Construct the env of a config for which `is_tensor_source` holds. An object is copied."""
    source, name, kwargs = config.id, get_tensor_env_name(config.id), dict(config.kwargs)
    if isinstance(source, str):
        spec = get_spec(source)
        time_limit = {"max_episode_steps": spec.max_episode_steps} if spec.max_episode_steps else {}
        source, kwargs = _get_tensor_class(source), spec.kwargs | time_limit | kwargs
    factory = functools.partial(copy.deepcopy, source) if isinstance(source, TensorEnv) else source
    parameters = {} if isinstance(source, TensorEnv) else inspect.signature(factory).parameters
    kwargs.pop("render_mode", None)  # it is an argument of the Gymnasium view
    time_limit_value = None if "max_episode_steps" in parameters else kwargs.pop("max_episode_steps", None)
    check_argument_names(name, kwargs, parameters, ["max_episode_steps"])
    if missing_methods := sorted(getattr(getattr(source, "func", source), "__abstractmethods__", ())):
        raise UsageError(f"{name} is a TensorEnv, so it must define {', '.join(missing_methods)}.")
    with use_construction_seed():
        env = factory(**kwargs)
    _check_attributes(env, name, time_limit_value)
    return env


def _check_attributes(env: Any, name: str, time_limit_value: Any) -> None:
    for attribute in ("observation_space", "action_space"):
        if not isinstance(getattr(env, attribute, None), gym.Space):
            raise UsageError(f"{name} needs the attribute {attribute}, the gymnasium.Space of one env.")
    time_limit = parse_time_limit(env.max_episode_steps if time_limit_value is None else time_limit_value)
    if time_limit != env.max_episode_steps or isinstance(env.max_episode_steps, float):
        env.max_episode_steps = None if time_limit == -1 else time_limit
