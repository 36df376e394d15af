"""Applying `env.kwargs` to the tree of config objects that describes an mjlab or Isaac Lab task."""

from collections.abc import Mapping
from typing import Any

from fulmen.errors import UsageError, format_name_suggestion

_PLAIN_TYPES = (bool, int, float, str, list, tuple)


def override_task_config(node: Any, overrides: Mapping[str, Any], env_id: str, path: str = "env.kwargs") -> None:
    """Set the existing attributes or items of `node` that `overrides` names. None removes a term of a manager."""
    fields = node if isinstance(node, dict) else vars(node)
    names = [name for name, value in fields.items() if not (str(name).startswith("_") or callable(value))]
    for name, value in overrides.items():
        key = f"{path}.{name}"
        if name not in names:
            suggestion = format_name_suggestion(str(name), map(str, names))
            raise UsageError(f"{key} is not a setting of {env_id}. {suggestion}".strip())
        current = fields[name]
        is_section = not (current is None or isinstance(current, _PLAIN_TYPES))
        if is_section and isinstance(value, Mapping):
            override_task_config(current, value, env_id, key)
        elif is_section and value is None and isinstance(node, dict):
            del node[name]
        elif is_section and value is not None:
            raise UsageError(f"{key}={value!r} would replace a section of {env_id}. Set its keys: {key}.KEY=VALUE")
        else:
            fields[name] = tuple(value) if isinstance(current, tuple) and isinstance(value, list) else value
