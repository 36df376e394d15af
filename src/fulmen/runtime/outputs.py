"""Reporting the cause when an output file or directory cannot be written."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fulmen.errors import UsageError


@contextlib.contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    """Turn an `OSError` in the block, which writes to `path`, into a `UsageError`."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror or error}.") from None


def check_writable(path: Path, *, is_directory: bool = False) -> None:
    """Raise a `UsageError` unless `path` and its missing parents can be created. It creates no file."""
    with explain_write_errors(path):
        if not is_directory and path.is_dir():
            raise IsADirectoryError("it is a directory")
        candidates = [path, *path.parents] if is_directory else path.parents
        directory = next(candidate for candidate in candidates if os.path.lexists(candidate))
        if not directory.is_dir():
            raise NotADirectoryError(f"{directory} is not a directory")
        tempfile.TemporaryFile(dir=directory).close()
