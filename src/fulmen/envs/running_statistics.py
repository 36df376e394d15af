"""Gymnasium's normalising wrappers, whose statistics reach neither checkpoints nor the evaluation envs."""

import functools
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym

from fulmen.envs.config import EnvConfig
from fulmen.envs.wrappers import iterate_layers
from fulmen.errors import UsageError
from fulmen.import_paths import describe_callable

_REPLACEMENTS = {"NormalizeObservation": "model.normalize_obs=true", "NormalizeReward": "algo.normalize_rewards=true"}
_EFFECTS = {
    "NormalizeObservation": "the policy gets observations on another scale than in training",
    "NormalizeReward": "returns are not in the env's units",
}


def find_running_statistics(env: Any) -> tuple[str, ...]:
    """Return the names of Gymnasium's wrappers around an env or a vector env that update running statistics."""
    layers = list(iterate_layers(env))
    names = [_get_base_name(type(layer)) for layer in layers if getattr(layer, "update_running_mean", False)]
    if isinstance(layers[-1], gym.vector.SyncVectorEnv):
        names += find_running_statistics(layers[-1].envs[0])
    elif isinstance(layers[-1], gym.vector.AsyncVectorEnv):
        attributes = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}
        names += [name for attribute, name in attributes.items() if layers[-1].call("has_wrapper_attr", attribute)[0]]
    return tuple(sorted({name for name in names if name}))


def find_saved_running_statistics(wrappers: Any) -> tuple[str, ...]:
    """Return the same names from the `env.wrappers` of a saved config, without importing or running anything."""
    return tuple(name for name in _REPLACEMENTS if re.search(rf"\bgymnasium\.[\w.]*\.{name}\b", str(wrappers)))


def describe_missing_statistics(names: Sequence[str]) -> str:
    """Return the warning for a saved run that was trained with the wrappers `names`."""
    return (
        f"This run used {' and '.join(names)}, whose running statistics were not saved. They start again in each "
        f"new env, so {', and '.join(_EFFECTS[name] for name in names)}."
    )


def refuse_running_statistics(names: Sequence[str], config: EnvConfig) -> None:
    if not names:
        return
    overrides = [_REPLACEMENTS[name] for name in names]
    wrapper_names = [_get_base_name(getattr(wrapper, "func", wrapper)) for wrapper in config.wrappers]
    if any(wrapper_names):
        other_wrappers = [wrapper for wrapper, name in zip(config.wrappers, wrapper_names, strict=True) if not name]
        overrides.insert(0, shlex.quote(f"env.wrappers={_format_override(other_wrappers)}"))
    inner_names = " and ".join(name for name in names if name not in wrapper_names)
    advice = f"Remove {inner_names} from the env, and use" if inner_names else "Use"
    raise UsageError(
        f"The running statistics of {' and '.join(names)} would reach neither checkpoints nor evaluation, so scores "
        f"would be wrong. {advice} Fulmen's own:\n"
        f"  {' '.join(overrides)}"
    )


def _get_base_name(wrapper_class: Any) -> str | None:
    bases = [base for base in getattr(wrapper_class, "__mro__", ()) if base.__module__.startswith("gymnasium.")]
    return next((base.__name__ for base in bases if base.__name__ in _REPLACEMENTS), None)


def _format_override(value: Any) -> str:
    """Return `value` in Hydra's override grammar."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_format_override, value))}]"
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{key}:{_format_override(item)}' for key, item in value.items())}}}"
    if isinstance(value, functools.partial) or hasattr(value, "__qualname__"):
        return _format_override(describe_callable(value))
    if isinstance(value, str) and "." in value and all(map(str.isidentifier, value.split("."))):
        return value
    return json.dumps(value) if value is None or isinstance(value, str | int | float) else "???"
