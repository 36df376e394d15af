"""Errors whose message names the cause and the fix. The command line shows them without a traceback."""

import difflib
import importlib
import traceback
from collections.abc import Iterable
from types import ModuleType


class FulmenError(Exception):
    """A run cannot continue, for the reason in the message."""


class UsageError(FulmenError, ValueError):
    """A setting, env or file that Fulmen cannot use."""


class NonFiniteError(FulmenError, FloatingPointError):
    """The data or an update contains a NaN or an infinity."""


class DivergenceError(NonFiniteError):
    """An update was not finite, so the weights must not be saved."""


def format_error(error: BaseException) -> str:
    """Return the message of one of Fulmen's errors, and the traceback of any other."""
    if isinstance(error, SystemExit):
        return f"An env, wrapper or callback called sys.exit({error.code!r})."
    return str(error) if isinstance(error, FulmenError) else "\n" + "".join(traceback.format_exception(error)).rstrip()


def format_name_suggestion(unknown_name: str, known_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of the `known_names`, or lists them if none is close."""
    names = {name.lower(): name for name in known_names}
    if nearest := difflib.get_close_matches(unknown_name.lower(), names, n=1):
        return f"Did you mean {names[nearest[0]]}?"
    return f"Choose from: {', '.join(sorted(names.values()))}." if 0 < len(names) <= 30 else ""


def format_install_hint(extra: str) -> str:
    if extra == "box2d":  # it has no wheel for Python 3.14, and pip's isolated build cannot run the swig package
        return (
            "With a C++ compiler installed and this environment activated, run: "
            "pip install swig setuptools pygame-ce && pip install --no-build-isolation box2d-py"
        )
    return f'In a clone of Fulmen, run: pip install ".[{extra}]"'


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that one of Fulmen's extras provides."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(f"This needs {error.name}, from the {extra} extra. {format_install_hint(extra)}") from None


def summarize_error(error: Exception) -> str:
    """Return the error's type and the start of its message, on one line."""
    first_line = next((line for line in str(error).splitlines() if line.strip()), "")
    return f"{type(error).__name__}: {first_line[:160]}"
