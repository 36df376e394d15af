"""Constructor arguments as plain data, so that a checkpoint can rebuild an object without pickle."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fulmen.errors import UsageError
from fulmen.import_paths import describe_callable, import_object
from fulmen.runtime.plain import pack_state

_CALLABLE_KEY = "__callable__"
_UNSAVED_KEY = "__unsaved__"


def bind_arguments(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Return the arguments of a call by parameter name. Defaults, and whatever `*args` receives, are omitted."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    arguments: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        kind = bound.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_KEYWORD:
            arguments |= value
        elif kind is not inspect.Parameter.VAR_POSITIONAL:
            arguments[name] = value
    return arguments


def serialize_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return data that `pack_state` accepts. A class or function is stored as its import path.

    Of any other object only the type's name is stored, so that training goes on, and loading asks for the object.
    """
    return {name: _serialize_value(value) for name, value in arguments.items()}


def _serialize_value(value: Any) -> Any:
    if isinstance(value, dict) and _CALLABLE_KEY in value:  # loading would import what this data names
        return {_UNSAVED_KEY: "dict"}
    if type(value) is dict:
        return serialize_arguments(value)
    if type(value) in (list, tuple):
        return type(value)(map(_serialize_value, value))
    if isinstance(value, str):  # subclasses too, such as the text of an environment reference
        return value
    if _is_function_importable(value):
        return create_callable_record(describe_callable(value))
    try:
        pack_state(value)
    except UsageError:
        return {_UNSAVED_KEY: type(value).__name__}
    return value


def create_callable_record(description: Mapping[str, Any]) -> dict[str, Any]:
    """Return the serialised form of the callable `{"_target_": import_path, **keywords}`."""
    keywords = {name: value for name, value in description.items() if name not in ("_target_", "_partial_")}
    return {_CALLABLE_KEY: description["_target_"], "keywords": serialize_arguments(keywords)}


def _is_function_importable(value: Any) -> bool:
    if isinstance(value, functools.partial):
        return not value.args and _is_function_importable(value.func)
    is_named = inspect.isclass(value) or inspect.isfunction(value)
    return is_named and "<" not in value.__qualname__  # as in `<lambda>` and `<locals>`


def list_import_paths(data: Any) -> list[str]:
    """Return each name that `deserialize_arguments` would import for `data`."""
    return [str(path) for path in _find_tagged_values(data, _CALLABLE_KEY)]


def list_unsaved_arguments(arguments: Mapping[str, Any]) -> list[str]:
    """Return the names of the serialised `arguments` that `deserialize_arguments` cannot restore."""
    return [name for name, data in arguments.items() if any(_find_tagged_values(data, _UNSAVED_KEY))]


def _find_tagged_values(data: Any, tag: str) -> Iterator[Any]:
    if isinstance(data, dict):
        if tag in data:
            yield data[tag]
        data = list(data.values())
    if isinstance(data, list | tuple):
        for item in data:
            yield from _find_tagged_values(item, tag)


def deserialize_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `serialize_arguments`. It imports `list_import_paths(arguments)`, so check their trust first."""
    return {name: _deserialize_value(data) for name, data in arguments.items()}


def _deserialize_value(data: Any) -> Any:
    if isinstance(data, list | tuple):
        return type(data)(map(_deserialize_value, data))
    if not isinstance(data, dict):
        return data
    if _CALLABLE_KEY not in data:
        return deserialize_arguments(data)
    target, keywords = import_object(data[_CALLABLE_KEY]), deserialize_arguments(data["keywords"])
    return functools.partial(target, **keywords) if keywords else target
