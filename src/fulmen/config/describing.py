"""Python objects as config values. One that cannot be rebuilt from a config becomes a placeholder."""

import functools
import operator
import os
import sys
from collections.abc import Callable

import numpy as np

from fulmen.config.placeholders import create_placeholder
from fulmen.config.tree import Config
from fulmen.import_paths import describe_callable

type Describer = Callable[[object], object]


def describe_data(value: object) -> object:
    """Return `value` as YAML data, in which a tuple becomes a list."""
    return _describe_container(value, describe_data)


def describe_argument(value: object) -> object:
    """Like `describe_data`, for the arguments of `make_factory`, which also rebuilds tuples, arrays and functions."""
    if type(value) is tuple:
        return {"_target_": "builtins.tuple", "_args_": [describe_argument(list(value))]}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"_target_": "numpy.array", "_args_": [value.tolist(), value.dtype.name]}
    if callable(value):
        node = describe_function(value, describe_argument)
        return node | {"_partial_": True} if isinstance(node, dict) else node
    return _describe_container(value, describe_argument)


def describe_function(function: object, describe_value: Describer = describe_data) -> Config | str:
    """Return the `_target_` node of a class, a function, or a `functools.partial` of one."""
    if isinstance(function, functools.partial):
        node = describe_function(function.func)
        if isinstance(node, str):
            return node
        if function.args:
            node["_args_"] = [describe_value(argument) for argument in function.args]
        return node | {name: describe_value(argument) for name, argument in function.keywords.items()}
    name = getattr(function, "__qualname__", None)
    if name is None or not callable(function):
        return create_placeholder(f"an object of type {type(function).__name__}")
    if not _is_function_importable(function, name):
        return create_placeholder("a lambda" if name.endswith("<lambda>") else f"{name}, which cannot be imported")
    return describe_callable(function)


def _is_function_importable(function: object, name: str) -> bool:
    try:
        return operator.attrgetter(name)(sys.modules[function.__module__]) is function
    except (AttributeError, KeyError):
        return False


def _describe_container(value: object, describe_item: Describer) -> object:
    if isinstance(value, np.bool_ | np.integer | np.floating):
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [describe_item(item) for item in value]
    if isinstance(value, dict) and all(type(key) in (str, int) for key in value):
        return {key: describe_item(item) for key, item in value.items()}
    return create_placeholder(f"an object of type {type(value).__name__}")
