"""Whether the code that a saved run names may be imported.

As Jupyter does for notebooks, Fulmen records a digest of what this user has saved, and trusts data that matches one.
"""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import platformdirs

from fulmen import import_paths
from fulmen.env_references import conceal_references, resolve_references
from fulmen.errors import UsageError
from fulmen.runtime.arguments import list_import_paths


def record_trusted_data(data: Any) -> None:
    """Trust `data` from now on. The record holds the directories in which the user's modules were looked up."""
    # Without a writable home directory, opening the run later needs an explicit `trust`.
    with contextlib.suppress(OSError):
        path = _get_record_path(data)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_text(json.dumps(import_paths.get_search_directories()))


def check_trusted(data: Any, requirements: Sequence[str], trust: bool) -> None:
    """Refuse `data`, if it has `requirements`, unless this user has saved it or passes `trust`."""
    if not requirements:
        return
    try:
        import_paths.add_search_directories(json.loads(_get_record_path(data).read_bytes()))
    except (OSError, ValueError):
        if not trust:
            raise UsageError(
                f"This run was not made by you on this machine, or has been edited, and it needs "
                f"{', '.join(requirements)!r:.300}, which could run code or send data. If you trust the run, pass "
                "--trust or trust=true on the command line, or trust=True in Python."
            ) from None


def record_trusted_policy(parameters: dict[str, Any]) -> None:
    """Trust the code that `parameters`, the result of `Policy.get_constructor_parameters`, names."""
    if _list_policy_imports(parameters):
        record_trusted_data(parameters)


def check_policy_trusted(parameters: dict[str, Any], trust: bool) -> None:
    check_trusted(parameters, _list_policy_imports(parameters), trust)


def open_policy_parameters(parameters: dict[str, Any], trust: bool, *, imports_class: bool = True) -> dict[str, Any]:
    """Return `parameters` with its environment references resolved, if the code that it names is trusted."""
    requirements = _list_policy_imports(parameters if imports_class else parameters | {"subclass": None})
    if not requirements:  # only the arguments of a user's code can hold references
        return parameters
    check_trusted(parameters, requirements, trust)
    return parameters | {name: resolve_references(parameters[name]) for name in ("model", "options")}


def _list_policy_imports(parameters: dict[str, Any]) -> list[str]:
    names = [parameters["subclass"]] if parameters["subclass"] else []
    if encoder := parameters["model"]["encoder"]:
        names.append(encoder.get("_target_") or "an encoder")
    return [*map(str, names), *list_import_paths(parameters["options"])]


def _get_record_path(data: Any) -> Path:
    text = json.dumps(conceal_references(data), skipkeys=True, default=repr)
    return platformdirs.user_data_path("fulmen") / "trusted" / hashlib.sha256(text.encode()).hexdigest()
