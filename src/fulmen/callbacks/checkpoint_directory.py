"""The files of a checkpoint directory: their names, and which of them are kept."""

import contextlib
import logging
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from fulmen.config.tree import Config
from fulmen.errors import UsageError
from fulmen.runtime.checkpoint import BEST_CHECKPOINT, LAST_CHECKPOINT, write_checkpoint
from fulmen.runtime.files import PARTIAL_SUFFIX, open_atomic
from fulmen.runtime.metadata import CheckpointMetadata, read_metadata
from fulmen.runtime.migrations import migrate_config

log = logging.getLogger(__name__)

SAVED_MARKER = ".saved"
"""A file in the run directory that exists once the run has written `last.ckpt`."""


class LastCheckpoint(NamedTuple):
    env_steps: int = 0
    replay_names: tuple[str, ...] = ()
    is_final: bool = False
    """Whether the run had finished at that step."""


def get_replay_names(env_steps: int, rank_count: int) -> tuple[str, ...]:
    return tuple(f"replay-{env_steps}-rank{rank}.bin" for rank in range(rank_count))


def read_last_checkpoint(directory: Path) -> LastCheckpoint:
    if (metadata := _read_metadata_if_valid(directory / LAST_CHECKPOINT)) is None:
        return LastCheckpoint()
    has_replay = all((directory / name).exists() for name in metadata.replay_names)
    return LastCheckpoint(metadata.env_steps, metadata.replay_names if has_replay else (), metadata.is_final)


def read_best_score(directory: Path, evaluation_settings: Config) -> float | None:
    """Return None if there is no `best.ckpt`, or if it was scored with other `evaluation_settings`."""
    if (metadata := _read_metadata_if_valid(directory / BEST_CHECKPOINT)) is None:
        return None
    saved = metadata.evaluation_settings or migrate_config(metadata.config or {}).get("eval", {})
    is_comparable = all(saved[key] == value for key, value in evaluation_settings.items() if key in saved)
    return metadata.score if is_comparable else None


def _read_metadata_if_valid(path: Path) -> CheckpointMetadata | None:
    try:
        return read_metadata(path)
    except UsageError:
        return None


def copy_last_checkpoint(directory: Path, last: LastCheckpoint, only_if_final: bool) -> None:
    """Copy `last.ckpt` to `final-N.ckpt` or `step-N.ckpt`, before it is replaced."""
    if not last.is_final and (only_if_final or not last.env_steps):
        return
    name = f"{'final' if last.is_final else 'step'}-{last.env_steps}.ckpt"
    with open_atomic(directory / name) as file:
        file.write((directory / LAST_CHECKPOINT).read_bytes())
    if last.is_final:
        log.info(f"The checkpoint at which the run had finished is kept as {name}.")


def rename_best_checkpoint(directory: Path) -> None:
    """Keep a `best.ckpt` whose score cannot be compared with new ones."""
    if (directory / BEST_CHECKPOINT).exists():
        metadata = _read_metadata_if_valid(directory / BEST_CHECKPOINT)
        name = f"best-{metadata.env_steps if metadata else 'unreadable'}.ckpt"
        (directory / BEST_CHECKPOINT).replace(directory / name)
        reason = "was scored with other eval settings" if metadata else "cannot be read"
        log.info(f"The earlier {BEST_CHECKPOINT} {reason}, and is kept as {name}.")


def prune_checkpoints(directory: Path, keep_count: int) -> None:
    """Delete all but the latest `keep_count` files `step-N.ckpt`. With 0, none is deleted."""
    if keep_count:
        paths = sorted(directory.glob("step-[0-9]*.ckpt"), key=lambda path: (len(path.name), path.name))
        for path in paths[:-keep_count]:
            path.unlink()


def prune_replays(directory: Path, kept_names: Collection[str]) -> None:
    stale_paths = [path for path in directory.glob("replay-*-rank*.bin") if path.name not in kept_names]
    for path in [*stale_paths, *directory.glob(f"*{PARTIAL_SUFFIX}")]:
        path.unlink(missing_ok=True)


def write_recovery_checkpoint(checkpoint: dict[str, Any]) -> Path | None:
    """Write `last.ckpt` into a new directory elsewhere, for a run whose own is deleted, read-only or full."""
    for parent in (platformdirs.user_data_path("fulmen"), Path(tempfile.gettempdir())):
        with contextlib.suppress(OSError):
            parent.mkdir(parents=True, exist_ok=True)
            path = Path(tempfile.mkdtemp(prefix="fulmen-recovered-", dir=parent), LAST_CHECKPOINT)
            write_checkpoint(checkpoint, path)
            return path
    return None
