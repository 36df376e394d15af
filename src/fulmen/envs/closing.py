"""Closing several envs, of which some may raise."""

import logging
from collections.abc import Callable, Iterable

from fulmen.errors import format_error

log = logging.getLogger(__name__)


def call_all_functions[T](functions: Iterable[Callable[[], T]]) -> list[T]:
    """Call every function and return the results. The first error is raised after the last call."""
    results, errors = [], []
    for function in functions:
        try:
            results.append(function())
        except (Exception, SystemExit) as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return results


def close_envs_or_warn(close: Callable[[], None]) -> None:
    """Log an error of `close` and do not raise it, since the envs' results stay valid."""
    try:
        close()
    except (Exception, SystemExit) as error:
        log.warning(f"Closing the envs failed: {format_error(error)}")
