"""Settings read from environment variables. Files hold the reference `${oc.env:NAME}`, and never the value."""

import os
import re
from collections.abc import Callable, Iterable
from typing import Any

from fulmen.errors import UsageError

REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
MIN_SECRET_LENGTH = 6
"""A shorter value of an environment variable would match other strings by chance."""
_SECRET_VARIABLE_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS?)(_|$)")


class EnvText(str):
    """A string that was built from environment variables. `template` has references in place of their values."""

    __slots__ = ("template",)
    template: str


def mark_variables(data: Any, names: Iterable[str]) -> Any:
    """Return `data` with each string that contains the value of one of the variables `names` as an `EnvText`."""
    references = {os.environ[name]: f"${{oc.env:{name}}}" for name in names if os.environ.get(name)}
    if not references:
        return data
    pattern = re.compile("|".join(map(re.escape, sorted(references, key=len, reverse=True))))
    return _map_strings(data, lambda text: _create_text(text, pattern.sub(lambda match: references[match[0]], text)))


def mark_secrets(data: Any) -> Any:
    """Python passes a secret by value. If a variable such as `API_KEY` has that value, files get a reference to it."""
    names = [name for name in os.environ if _SECRET_VARIABLE_NAME.search(name.upper())]
    return mark_variables(data, [name for name in names if len(os.environ[name]) >= MIN_SECRET_LENGTH])


def conceal_references(data: Any) -> Any:
    """Return `data` in the form that may be written to a file."""
    return _map_strings(data, lambda text: text.template if isinstance(text, EnvText) else text)


def resolve_references(data: Any) -> Any:
    """The inverse of `conceal_references`. Call it only on trusted data."""
    return _map_strings(data, lambda text: _create_text(REFERENCE.sub(_read_variable, text), conceal_references(text)))


def strip_templates(data: Any) -> Any:
    """Return `data` with plain strings, for the user's own code."""
    return _map_strings(data, lambda text: "".join(text))


def _read_variable(match: re.Match[str]) -> str:
    if match[1] not in os.environ:
        raise UsageError(f"The run reads a setting from the environment variable {match[1]}, which is not set.")
    return os.environ[match[1]]


def _create_text(value: str, template: str) -> str:
    if value == template:
        return value
    text = EnvText(value)
    text.template = template
    return text


def _map_strings(data: Any, function: Callable[[str], str]) -> Any:
    if isinstance(data, dict):
        return {key: _map_strings(value, function) for key, value in data.items()}
    if type(data) in (list, tuple):
        return type(data)(_map_strings(item, function) for item in data)
    return function(data) if type(data) in (str, EnvText) else data
