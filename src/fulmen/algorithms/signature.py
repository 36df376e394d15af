"""An algorithm's complete settings, including those that its constructor passes on as `**settings`."""

import inspect
from collections.abc import Iterator
from typing import Any

from fulmen.settings import ArgumentRecorder

_SETTINGS_HEADING = "Settings:\n"


def iterate_constructors(cls: type) -> Iterator[tuple[type, list[inspect.Parameter]]]:
    """Yield each class whose constructor a keyword argument can reach, and its parameters without `self`."""
    for base in cls.__mro__:
        if "__init__" in vars(base):
            _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
            yield base, parameters
            if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
                return


def merge_signatures(cls: type, excluded_names: tuple[str, ...]) -> inspect.Signature:
    """Return the signature of `cls` with the inherited keyword arguments in place of `**settings`."""
    merged: dict[str, inspect.Parameter] = {}
    for index, (_, parameters) in enumerate(iterate_constructors(cls)):
        for parameter in parameters:
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if not is_variadic and parameter.name not in excluded_names:
                kind = parameter.KEYWORD_ONLY if index else parameter.kind
                merged.setdefault(parameter.name, parameter.replace(kind=kind, annotation=parameter.empty))
    return inspect.Signature(list(merged.values()))


def merge_docstrings(cls: type, names: set[str]) -> str:
    """Return the docstring of `cls`, whose "Settings:" section also describes the inherited settings in `names`.

    In that section, an entry is a line `name: description`, and lines with a deeper indent continue it.
    """
    entries: dict[str, list[str]] = {}
    for base in cls.__mro__:
        lines: list[str] = []
        for line in inspect.cleandoc(base.__doc__ or "").partition(_SETTINGS_HEADING)[2].splitlines():
            if not line.startswith(8 * " "):
                lines = []
                entries.setdefault(line.partition(":")[0].strip(), lines)
            lines.append(line)
    summary = inspect.cleandoc(cls.__doc__ or "").partition(_SETTINGS_HEADING)[0].rstrip()
    section = "\n".join(line for name, lines in entries.items() if name in names for line in lines)
    return f"{summary}\n\n{_SETTINGS_HEADING}{section}".lstrip()


def get_constructor_arguments(instance: ArgumentRecorder) -> dict[str, Any]:
    """Return the arguments that `instance` was constructed with, by parameter name."""
    args, kwargs = instance.constructor_call
    return dict(zip(get_merged_signature(type(instance)).parameters, args, strict=False)) | kwargs


def get_merged_signature(cls: type) -> inspect.Signature:
    # An algorithm's `__signature__` is already merged, and lacks the inherited settings that it does not use.
    return inspect.signature(cls) if hasattr(cls, "__signature__") else merge_signatures(cls, ())
