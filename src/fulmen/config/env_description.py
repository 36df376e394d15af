"""An env that was given in Python, as the `id`, `kwargs` and `wrappers` of a config."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from fulmen.config.describing import describe_argument, describe_data, describe_function
from fulmen.config.placeholders import create_placeholder
from fulmen.config.tree import Config
from fulmen.envs.env_object import EnvObject
from fulmen.envs.registry import get_env_family, get_spec, is_stock_env
from fulmen.envs.tensor_env import TensorEnv
from fulmen.envs.wrappers import iterate_layers

# Entries of a spec's `kwargs` that do not change the task.
_IGNORED_KWARGS = ("render_mode", "num_envs", "vectorization_mode", "vector_kwargs")


class EnvNode(NamedTuple):
    id: str | Config
    """A registered id, the `_target_` node of a function, or a placeholder."""
    kwargs: Config
    wrappers: list[object]


def describe_env(source: object) -> EnvNode:
    """`source` is an id, a function, an `EnvObject`, a `TensorEnv` or a vector env."""
    if isinstance(source, str):
        return EnvNode(_qualify_env_id(source), {}, [])
    if isinstance(source, EnvObject):
        return _describe_env_object(source.original)
    if isinstance(source, TensorEnv):
        if vars(source):
            return _create_unnamed_node(f"a {type(source).__name__} object, whose arguments are not recorded")
        source = type(source)
    if isinstance(source, gym.vector.VectorEnv):
        return _describe_vector_env(source)
    return EnvNode(describe_function(source, describe_argument), {}, [])


def describe_wrapper(wrapper: Callable[..., Any]) -> object:
    return describe_function(wrapper, describe_argument)


def _qualify_env_id(env_id: str) -> str:
    """Prefix the module of the env's class, since another process must import something to register the id."""
    if (
        ":" in env_id
        or env_id.startswith("fulmen/")
        or is_stock_env(env_id)
        or get_env_family(env_id) in ("atari", "mjlab", "gymnax")
    ):
        return env_id
    spec = get_spec(env_id)
    entry_point = spec.entry_point or spec.vector_entry_point
    module = entry_point.partition(":")[0] if isinstance(entry_point, str) else getattr(entry_point, "__module__", None)
    return f"{module}:{env_id}" if module else env_id


def _describe_env_object(env: gym.Env[Any, Any]) -> EnvNode:
    spec = env.spec
    if spec is None or spec.id not in gym.registry:
        return _create_unnamed_node(f"a {type(env.unwrapped).__name__} object, which has no spec")
    registered = gym.registry[spec.id]
    kwargs = _find_changed_kwargs(spec)
    if is_stock_env(spec.id) and (name := _find_changed_attribute(env, spec.id, kwargs)):
        return _create_unnamed_node(f"a {spec.id} object whose attribute {name} was changed")
    time_limits = [layer.spec for layer in iterate_layers(env) if isinstance(layer, gym.wrappers.TimeLimit)]
    step_limit = min((item.max_episode_steps for item in time_limits if item and item.max_episode_steps), default=None)
    if step_limit != registered.max_episode_steps:
        kwargs["max_episode_steps"] = step_limit or -1  # `gym.make` takes -1 for no limit
    wrapper_specs = spec.additional_wrappers[len(registered.additional_wrappers) :]
    described_kwargs = {name: describe_data(value) for name, value in kwargs.items()}
    return EnvNode(_qualify_env_id(spec.id), described_kwargs, [_describe_wrapper_spec(item) for item in wrapper_specs])


def _describe_vector_env(env: gym.vector.VectorEnv[Any, Any, Any]) -> EnvNode:
    """Only `gym.make_vec` records a spec, and vector wrappers add nothing to it."""
    spec = env.spec
    if env is not env.unwrapped or spec is None or spec.id not in gym.registry:
        return _create_unnamed_node(f"a {type(env).__name__} object, which has no spec")
    kwargs = _find_changed_kwargs(spec)
    wrappers = [describe_wrapper(wrapper) for wrapper in kwargs.pop("wrappers", ())]
    return EnvNode(_qualify_env_id(spec.id), {name: describe_data(value) for name, value in kwargs.items()}, wrappers)


def _create_unnamed_node(description: str) -> EnvNode:
    return EnvNode(create_placeholder(description), {}, [])


def _find_changed_kwargs(spec: EnvSpec) -> dict[str, Any]:
    """Values are compared as text, since `==` on arrays has no truth value."""
    defaults = gym.registry[spec.id].kwargs
    return {
        name: value
        for name, value in spec.kwargs.items()
        if name not in _IGNORED_KWARGS and (name not in defaults or repr(value) != repr(defaults[name]))
    }


def _find_changed_attribute(env: gym.Env[Any, Any], env_id: str, kwargs: dict[str, Any]) -> str | None:
    """A spec does not record assignments such as `env.unwrapped.gravity = 20.0`."""
    with contextlib.closing(gym.make(env_id, **kwargs)) as reference:
        for name, value in vars(reference.unwrapped).items():
            if isinstance(value, float) and repr(getattr(env.unwrapped, name, None)) != repr(value):
                return name
    return None


def _describe_wrapper_spec(spec: WrapperSpec) -> object:
    try:
        wrapper_class = gym.envs.registration.load_env_creator(spec.entry_point)
    except AttributeError:
        return create_placeholder(f"{spec.name}, which cannot be imported")
    if spec.kwargs is None and len(inspect.signature(wrapper_class).parameters) > 1:
        return create_placeholder(f"{spec.name}, which does not record its arguments with RecordConstructorArgs")
    return describe_wrapper(functools.partial(wrapper_class, **(spec.kwargs or {})))
