"""The cache of compiled graphs. Each has a build directory of its own, and a manifest with its checksums.

A power failure or a full disk can truncate any file, and loading a truncated library crashes the process. So a build is
used only if it matches its manifest, and is otherwise deleted and rebuilt.
"""

import contextlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock
import xxhash

from fulmen.runtime.files import write_text

_SOURCE = "source.txt"


def load_or_build_graph[Loaded](
    root: Path, key: str, generate: Callable[[Path], str], load: Callable[[Path, str], Loaded]
) -> Loaded:
    """`generate(directory)` returns source code, and `load(directory, source)` builds whatever is missing from it."""
    manifest, directory = root / "fulmen" / key, root / "fulmen-builds" / key
    directory.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(directory.with_suffix(".lock")):  # ranks and sweep jobs wait for one build
        if _matches_manifest(directory, manifest):
            return load(directory, (directory / _SOURCE).read_text("utf-8"))
        shutil.rmtree(directory, ignore_errors=True)
        write_text(directory / _SOURCE, source := generate(directory))
        loaded = load(directory, source)
        write_text(manifest, json.dumps(_compute_checksums(directory)))
        return loaded


def _matches_manifest(directory: Path, manifest: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return json.loads(manifest.read_bytes()) == _compute_checksums(directory)
    return False


def _compute_checksums(directory: Path) -> dict[str, str]:
    paths = [path for path in directory.rglob("*") if path.suffix in (".txt", ".py", ".so", ".pyd")]
    return {str(path.relative_to(directory)): xxhash.xxh3_64_hexdigest(path.read_bytes()) for path in paths}
