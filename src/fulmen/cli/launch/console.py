"""Console output: Fulmen's log records and errors, with the libraries' warnings filtered out."""

import contextlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Buffer, Iterator
from pathlib import Path
from typing import override

from fulmen.errors import UsageError, format_error

INTERRUPT_EXIT_CODE = 130

_LIBRARY_MODULES = r"(pytorch_lightning|lightning_fabric|torch|hydra|optuna|wandb|pygame|pkg_resources|glfw)\b"
_LIGHTNING_LOGGERS = ("pytorch_lightning.utilities.rank_zero", "lightning_fabric.utilities.rank_zero")


class _ConsoleHandler(logging.Handler):
    @override
    def emit(self, record: logging.LogRecord) -> None:
        # The streams are looked up for each record, since a progress bar replaces them while it is shown.
        print(self.format(record), file=sys.stderr if record.levelno >= logging.WARNING else sys.stdout, flush=True)


def configure_output(warnings_only: bool = False) -> None:
    """`warnings_only` is for the ranks other than 0."""
    logger = logging.getLogger("fulmen")
    logger.handlers, logger.propagate = [_ConsoleHandler()], False
    logger.setLevel(logging.WARNING if warnings_only else os.environ.get("FULMEN_LOG", "INFO").upper())
    for name in _LIGHTNING_LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module=_LIBRARY_MODULES)
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")


@contextlib.contextmanager
def restore_output() -> Iterator[None]:
    """On exit, undo what `configure_output` and `ignore_output_errors` have done to loggers and streams."""
    loggers = [logging.getLogger(name) for name in ("fulmen", *_LIGHTNING_LOGGERS)]
    states = [(logger, list(logger.handlers), logger.propagate, logger.level) for logger in loggers]
    streams = {"stdout": sys.stdout, "stderr": sys.stderr}
    try:
        yield
    finally:
        for logger, handlers, propagate, level in states:
            logger.handlers, logger.propagate = handlers, propagate
            logger.setLevel(level)
        for name, stream in streams.items():
            if isinstance(replacement := getattr(sys, name), _LossyStream):
                replacement.flush()
                setattr(sys, name, stream)


class _LossyFile(io.FileIO):
    """Discards what cannot be written."""

    @override
    def write(self, data: Buffer) -> int:
        size = memoryview(data).nbytes
        try:
            return super().write(data) or size  # None if a non-blocking pipe is full
        except OSError:
            return size


class _LossyStream(io.TextIOWrapper):
    def __init__(self, descriptor: int, original: io.TextIOWrapper) -> None:
        file = io.BufferedWriter(_LossyFile(descriptor, "w", closefd=False))
        is_line_buffered = original.line_buffering or original.write_through
        super().__init__(file, original.encoding, "backslashreplace", line_buffering=is_line_buffered)


def ignore_output_errors() -> None:
    """Let training, and an env's `print`, continue when a pipe breaks, a terminal hangs up or a log's disk fills."""
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        stream = getattr(sys, name)
        if stream is None:  # closed from the start
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115
        elif stream is getattr(sys, f"__{name}__"):
            with contextlib.suppress(OSError):
                stream.flush()
            setattr(sys, name, _LossyStream(descriptor, stream))


def report_error(error: BaseException, location: str = "") -> int:
    """Print an error, with a traceback unless it is a `FulmenError`, and return the exit code for it."""
    if is_interrupt(error):
        return INTERRUPT_EXIT_CODE
    text = format_error(error)
    separator = "" if text.startswith("\n") else " "
    print(f"Error{location}:{separator}{text}", file=sys.stderr, flush=True)
    return 2 if isinstance(error, UsageError) else 1


def is_interrupt(error: BaseException) -> bool:
    """Lightning turns KeyboardInterrupt into SystemExit."""
    return isinstance(error.__context__ if isinstance(error, SystemExit) else error, KeyboardInterrupt)
