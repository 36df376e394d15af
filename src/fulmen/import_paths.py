"""Callables as plain data, `{"_target_": "package.name", **kwargs}`, for configs and checkpoints."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fulmen.errors import UsageError

_search_directories: list[str] = []
_appended_directories: set[str] = set()


def get_search_directories() -> list[str]:
    """Return the working directory, and the added directories that a module has been imported from."""
    return [str(Path.cwd()), *(directory for directory in _search_directories if directory in sys.path)]


def add_search_directories(directories: Iterable[str]) -> None:
    """Let `import_object` search these before the working directory."""
    _search_directories[:] = dict.fromkeys([*directories, *_search_directories])


@contextlib.contextmanager
def restore_import_path() -> Iterator[None]:
    """On exit, remove the directories that `import_object` has added to `sys.path` within the block."""
    previous_path = list(sys.path)
    try:
        yield
    finally:
        sys.path[:] = [item for item in sys.path if item in previous_path or item not in _appended_directories]


def is_fulmen_class(cls: type) -> bool:
    return cls.__module__.startswith("fulmen.")


def describe_callable(target: Callable[..., Any]) -> dict[str, Any]:
    if isinstance(target, functools.partial):
        if target.args:
            raise UsageError(f"A checkpoint can record keyword arguments only. Name those of {target}.")
        return {**describe_callable(target.func), **target.keywords}
    module = "torch.optim" if target.__module__.startswith("torch.optim.") else target.__module__
    return {"_target_": f"{module}.{target.__qualname__}"}


def import_object(name: str) -> Any:
    """Import `package.name`. Errors inside the imported code keep their traceback."""
    _extend_import_path(re.split(r"[.:]", name)[0])
    try:
        return pkgutil.resolve_name(name)
    except ModuleNotFoundError as error:
        if not name.startswith(error.name or ""):
            raise
        raise UsageError(f"Cannot import {name}: no module {error.name} is installed or in this directory.") from None
    except (AttributeError, ValueError) as error:
        if _is_raised_by_module_code(error):
            raise
        raise UsageError(f"Cannot import {name}: {error}.") from None


def _extend_import_path(module: str) -> None:
    """Add a search directory to `sys.path` only if it holds `module`, which the user or a trusted run has named.

    Libraries try optional imports, so an untrusted directory on `sys.path` would execute modules that no config names.
    """
    if not module.isidentifier():
        return
    loaded_module = sys.modules.get(module)
    if loaded_module is None and importlib.util.find_spec(module):
        return
    for directory in [*_search_directories, str(Path.cwd())]:
        spec = importlib.machinery.PathFinder.find_spec(module, [directory])
        # A module that an earlier run has loaded needs its directory again, for this run's child processes.
        if spec and (
            loaded_module is None or (spec.origin and spec.origin == getattr(loaded_module, "__file__", None))
        ):
            if directory not in sys.path:
                sys.path.append(directory)
                _appended_directories.add(directory)
            return


def _is_raised_by_module_code(error: Exception) -> bool:
    return any(frame.f_code.co_name == "<module>" for frame, _ in traceback.walk_tb(error.__traceback__))


def make_partial(description: Mapping[str, Any]) -> Callable[..., Any]:
    """The inverse of `describe_callable`."""
    if "_target_" not in description:
        raise UsageError(f"{dict(description)} needs a _target_ that names a class or function.")
    kwargs = {key: value for key, value in description.items() if key not in ("_target_", "_partial_")}
    return functools.partial(import_object(description["_target_"]), **kwargs)
