"""Callables from the `_target_` nodes of a config."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from fulmen.config.tree import Config
from fulmen.env_references import strip_templates
from fulmen.errors import UsageError, format_name_suggestion
from fulmen.import_paths import import_object

_HYDRA_KEYS = ("_target_", "_partial_", "_args_", "_convert_")


def make_factory(node: object, key: str) -> Callable[..., Any]:
    """Return a callable from a dotted name, or from a `_target_` with arguments that may hold further targets."""
    node = {"_target_": node} if isinstance(node, str) else node
    if not isinstance(node, dict) or "_target_" not in node:
        raise UsageError(f"{key} needs a _target_ that names a class, but is {node!r}.")
    target = import_object(node["_target_"])
    arguments = {name: value for name, value in node.items() if name not in _HYDRA_KEYS}
    parameters = inspect.signature(target).parameters
    takes_any_name = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if not takes_any_name and (unknown_names := arguments.keys() - parameters.keys()):
        name = min(unknown_names)
        raise UsageError(f"{key}: {node['_target_']} takes no {name}. {format_name_suggestion(name, parameters)}")
    # Hydra's `instantiate` would resolve any `${...}` in a saved run's arguments.
    return functools.partial(target, *_build_value(node.get("_args_", []), key), **_build_value(arguments, key))


def _build_value(node: object, key: str) -> Any:
    if isinstance(node, dict) and "_target_" in node:
        factory = make_factory(node, key)
        return factory if node.get("_partial_") else factory()
    if isinstance(node, dict):
        return {name: _build_value(child, key) for name, child in node.items()}
    if isinstance(node, list):
        return [_build_value(child, key) for child in node]
    return strip_templates(node)


def list_wrappers(env: Config) -> list[Any]:
    """Return the nodes in `env.wrappers`, which may be a list, a dict by name, or a single node."""
    wrappers = env["wrappers"] or []
    if isinstance(wrappers, dict) and "_target_" not in wrappers:
        return list(wrappers.values())
    return wrappers if isinstance(wrappers, list) else [wrappers]


def build_env_settings(env: Config) -> Config:
    """Return the `env` section as arguments of `EnvConfig`."""
    wrappers = [make_factory(wrapper, "env.wrappers") for wrapper in list_wrappers(env)]
    return strip_templates(env) | {"id": build_env_source(env["id"], "env.id"), "wrappers": wrappers}


def build_env_source(node: object, key: str) -> Any:
    """Return an env id as it is, and a `_target_` node as the function that makes the env."""
    return make_factory(node, key) if isinstance(node, dict) else strip_templates(node)


def get_env_name(node: object) -> str:
    return str(node.get("_target_") if isinstance(node, dict) else node)
