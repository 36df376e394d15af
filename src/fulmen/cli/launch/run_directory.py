"""Naming and locking a run directory."""

import contextlib
import datetime
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

import filelock

from fulmen.analysis.runs import CONFIG_FILE, METRICS_FILE, SUMMARY_FILE
from fulmen.errors import UsageError
from fulmen.runtime.files import pin_directory

CHECKPOINT_SUBDIRECTORY = Path("checkpoints")

_LOCK_TIMEOUT_SECONDS = 2  # the env workers of a killed run hold the lock until they have exited


def generate_run_directory_path(algorithm_name: str, env_name: str) -> Path:
    label = re.sub(r"[^\w.-]+", "-", f"{algorithm_name.lower()}_{env_name.rpartition(':')[2]}")
    return Path("runs", f"{datetime.datetime.now():%Y-%m-%d_%H-%M-%S}_{label}_{secrets.token_hex(2)}")


@contextlib.contextmanager
def lock_run_directory(run_directory: Path, may_hold_run: bool) -> Iterator[Path]:
    """Create and lock the directory, and yield a path that keeps naming it whatever is renamed.

    The operating system releases the lock when the process ends, however it ends.
    """
    with contextlib.ExitStack() as stack:
        try:
            run_directory.mkdir(parents=True, exist_ok=True)
            pinned_directory = stack.enter_context(pin_directory(run_directory))
            stack.enter_context(filelock.FileLock(pinned_directory / ".lock", timeout=_LOCK_TIMEOUT_SECONDS))
        except filelock.Timeout:
            raise UsageError(f"Another process is training in {run_directory}.") from None
        except OSError as error:
            raise create_unwritable_directory_error(run_directory, error) from None
        run_files = (CONFIG_FILE, METRICS_FILE, SUMMARY_FILE, CHECKPOINT_SUBDIRECTORY)
        if not may_hold_run and any((pinned_directory / name).exists() for name in run_files):
            raise UsageError(
                f"{run_directory} already holds a run. Continue it with resume={run_directory}, or choose another "
                "run_dir."
            )
        yield pinned_directory


def create_unwritable_directory_error(run_directory: Path, error: OSError) -> UsageError:
    return UsageError(f"Cannot write to run_dir={run_directory}: {error.strerror}.")
