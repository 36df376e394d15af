"""Checkpoint files: Lightning's format, with Fulmen's part under one key. Reading one runs no code from it."""

import io
import os
import zipfile
from pathlib import Path
from typing import Any

import torch

from fulmen.errors import UsageError
from fulmen.runtime.files import get_display_path, open_atomic

KEY = "fulmen"
"""The key of Fulmen's own data in a checkpoint."""
FORMAT_VERSION = 2

LAST_CHECKPOINT, BEST_CHECKPOINT = "last.ckpt", "best.ckpt"


def find_checkpoint(path: str | os.PathLike[str], name: str = LAST_CHECKPOINT) -> Path:
    """Return `path` if it is a file, and otherwise the checkpoint called `name` in that run directory."""
    path = Path(path).expanduser()
    if not path.exists():
        raise UsageError(f"{path} does not exist.")
    for candidate in (path, path / "checkpoints" / name, path / name):
        if candidate.is_file():
            return candidate
    # A run from Python may keep its checkpoints in a subdirectory of another name.
    if (path / "config.yaml").exists() and not (path / "checkpoints").exists():
        candidates = list(path.glob(f"*/{name}"))
        if len(candidates) == 1:
            return candidates[0]
    raise UsageError(f"{path} holds no checkpoints/{name}.")


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(damaged)
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from None
    except Exception:
        raise UsageError(f"{path} is damaged, or is not a Fulmen checkpoint.") from None
    check_format(checkpoint, str(path))
    return checkpoint


def check_format(checkpoint: Any, name: str) -> None:
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get(KEY), dict) or "format" not in checkpoint[KEY]:
        raise UsageError(f"{name} is not a Fulmen checkpoint.")
    if checkpoint[KEY]["format"] > FORMAT_VERSION:
        raise UsageError(
            f"{name} has the newer format version {checkpoint[KEY]['format']}, and this Fulmen reads up to "
            f"{FORMAT_VERSION}. Upgrade Fulmen to open it."
        )


def load_weights(module: torch.nn.Module, state_dict: dict[str, torch.Tensor], strict: bool = True) -> None:
    """`module.load_state_dict`, with a `UsageError` for weights that do not fit."""
    try:
        module.load_state_dict(state_dict, strict=strict)
    except RuntimeError as error:
        reason = " ".join(str(error).partition("\n")[2].split())
        raise UsageError(f"The checkpoint's weights do not fit this {type(module).__name__}: {reason:.500}") from None


def check_replay_files(path: Path, saved: dict[str, Any]) -> None:
    """Refuse to continue, and then overwrite, the checkpoint at `path` without the replay that it names."""
    for name in saved.get("replay_files", []):
        if not (replay_path := path.parent / Path(name).name).exists():
            raise UsageError(
                f"{get_display_path(replay_path)} is missing, and {path.name} needs it. Restore it, or pass "
                "checkpoint.replay=false to continue with an empty replay."
            )


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    contents = io.BytesIO()  # torch.save reports a full disk as a RuntimeError without the cause
    torch.save(checkpoint, contents)
    with open_atomic(path) as file:
        file.write(contents.getbuffer())
