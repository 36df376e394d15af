"""The wrappers that Fulmen applies to an env, and searching an env's wrappers."""

import copy
from collections.abc import Iterator
from typing import Any, override

import gymnasium as gym

from fulmen.envs.duck_typed import DuckTypedVectorEnv
from fulmen.errors import UsageError, format_name_suggestion
from fulmen.spaces import MASK

FALLBACK_TRUNCATED = "fulmen.fallback_truncated"
"""The `info` key under which `FallbackTimeLimit` reports whether it truncated the episode."""


def iterate_layers(env: Any) -> Iterator[Any]:
    """Yield the wrappers of an env or a vector env from the outside in, and then the env itself."""
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper | DuckTypedVectorEnv):
        yield env
        env = env.env
    yield env
    if isinstance(env, gym.vector.VectorEnv) and env.unwrapped is not env:  # ManiSkill's wraps one without saying so
        yield env.unwrapped


def find_wrapper(env: gym.Env[Any, Any], wrapper_class: type) -> Any:
    return next((layer for layer in iterate_layers(env) if isinstance(layer, wrapper_class)), None)


def find_attribute_owner(env: Any, name: str) -> Any:
    """Return the outermost layer of an env or a vector env that has the attribute `name`, or None."""
    return next((layer for layer in iterate_layers(env) if hasattr(layer, name)), None)


def check_has_method(env: Any, name: str) -> None:
    """Refuse `name` unless it is a method of an env, of a vector env or of one of their wrappers."""
    owner = find_attribute_owner(env, name)
    if owner is None:
        layers = list(iterate_layers(env))
        if isinstance(layers[-1], gym.vector.SyncVectorEnv):
            layers += iterate_layers(layers[-1].envs[0])
        stock_names = {*dir(gym.Wrapper), *dir(gym.vector.SyncVectorEnv)}
        names = {key for layer in layers for key in dir(type(layer)) if callable(getattr(type(layer), key, None))}
        suggestion = format_name_suggestion(name, [key for key in names - stock_names if not key.startswith("_")])
        raise UsageError(f"Neither the env nor one of its wrappers has a method {name}. {suggestion}".strip())
    if not callable(getattr(owner, name)):
        raise UsageError(
            f"The env's {name} is not a method. Read it with the method get_wrapper_attr({name!r}), and set it with "
            f"set_wrapper_attr({name!r}, VALUE)."
        )


class KeepOpen(gym.Wrapper[Any, Any, Any, Any]):
    """Ignores `close`, for an env that the user owns."""

    @override
    def close(self) -> None:
        pass


class DefaultResetOptions(gym.Wrapper[Any, Any, Any, Any]):
    """Passes a copy of `options` to each reset. The options that a call gives itself take precedence."""

    def __init__(self, env: gym.Env[Any, Any], options: dict[str, Any]) -> None:
        super().__init__(env)
        self._default_options = options

    @override
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.env.reset(seed=seed, options=copy.deepcopy(self._default_options) | (options or {}))


class FallbackTimeLimit(gym.Wrapper[Any, Any, Any, Any]):
    """The evaluation's time limit for an env that has none. It sets `FALLBACK_TRUNCATED` in each last step's info."""

    def __init__(self, env: gym.Env[Any, Any], max_steps: int) -> None:
        super().__init__(env)
        self._max_steps, self._step_count = max_steps, 0

    @override
    def reset(self, **options: Any) -> Any:
        self._step_count = 0
        return self.env.reset(**options)

    @override
    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._step_count += 1
        if terminated or truncated:
            return obs, reward, terminated, truncated, {**(info or {}), FALLBACK_TRUNCATED: False}
        if self._step_count >= self._max_steps:
            return obs, reward, False, True, {**(info or {}), FALLBACK_TRUNCATED: True}
        return obs, reward, terminated, truncated, info


class MaskFromMethod(gym.Wrapper[Any, Any, Any, Any]):
    """Puts the result of a method, such as sb3-contrib's `action_masks`, into an `info` that has no mask."""

    def __init__(self, env: gym.Env[Any, Any], method_name: str) -> None:
        super().__init__(env)
        self._get_mask = env.get_wrapper_attr(method_name)

    @override
    def reset(self, **options: Any) -> Any:
        obs, info = self.env.reset(**options)
        return obs, self._add_mask(info or {})

    @override
    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, info if terminated else self._add_mask(info or {})

    def _add_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        return info if MASK in info else {**info, MASK: self._get_mask()}
