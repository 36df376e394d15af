"""Conversion of the errors of Ray's processes into the errors that the learner reports."""

import re

from ray import exceptions

from fulmen.errors import FulmenError

ACTOR_DEATH_ERRORS = (exceptions.RayActorError, exceptions.ObjectLostError, exceptions.OutOfMemoryError)
_ANSI_COLOUR_CODE = re.compile(r"\x1b\[[\d;]+m")


class ReplayDiedError(FulmenError):
    def __init__(self, *_: object) -> None:  # unpickling passes the message
        super().__init__("The replay actor has died, and its contents are lost. Resume from the last checkpoint.")


def unwrap_task_error(error: exceptions.RayTaskError, source: str) -> Exception:
    """Return the cause of `error` if its message suffices, and otherwise an error with the traceback in `source`."""
    if isinstance(error.cause, FulmenError | OSError) and not isinstance(error.cause, ConnectionError):
        return error.cause
    return FulmenError(f"{source} raised:\n{_ANSI_COLOUR_CODE.sub('', str(error)).rstrip()}")
