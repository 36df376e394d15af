"""Writing files so that a kill or a full disk at any moment leaves the previous version intact."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"


@contextlib.contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` once it has been written and synced."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(path.name + PARTIAL_SUFFIX)
    partial_path.unlink(missing_ok=True)  # an untrusted run directory may have a symlink of this name
    try:
        with partial_path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with open_atomic(path) as file:
        file.write(text.encode())


@contextlib.contextmanager
def pin_directory(directory: Path) -> Iterator[Path]:
    """Yield a path that keeps naming `directory` if it is renamed, or if a symlink to it is retargeted."""
    if sys.platform == "win32":  # Windows does not rename a directory that has an open file, such as its lock
        yield directory.resolve()
        return
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        stat_result = os.fstat(descriptor)
        aliases = (
            Path(f"/proc/{os.getpid()}/fd/{descriptor}"),
            Path(f"/.vol/{stat_result.st_dev}/{stat_result.st_ino}"),
        )
        yield next((alias for alias in aliases if os.path.isdir(alias)), directory.resolve())  # noqa: PTH112
    finally:
        os.close(descriptor)


def get_display_path(path: Path) -> Path:
    """Return the current name of a path that may be pinned, relative to the working directory if it is inside."""
    resolved = path.resolve()
    with contextlib.suppress(ValueError, OSError):
        return resolved.relative_to(Path.cwd())
    return resolved
