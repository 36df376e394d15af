"""Operations on a config, which is a tree of dicts, lists and scalars that is addressed by dotted keys."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

type Config = dict[str, Any]


class Difference(NamedTuple):
    key: str
    old_value: object
    new_value: object


def merge_configs(base: Config, update: Config) -> Config:
    """Return `base` updated recursively. A node that names another `_target_` drops the previous arguments."""
    result = dict(base)
    for key, value in update.items():
        previous = base.get(key)
        if isinstance(value, dict) and isinstance(previous, dict):
            previous_target = previous.get("_target_")
            if previous_target is None or value.get("_target_", previous_target) == previous_target:
                value = merge_configs(previous, value)
        result[key] = value
    return result


def get_value(config: Config, key: str) -> Any:
    """Return the value at the dotted `key`, or None if there is none."""
    node: Any = config
    for name in key.split("."):
        node = node.get(name) if isinstance(node, dict) else None
    return node


def is_key_within(key: str, parent_keys: Iterable[str]) -> bool:
    """Return whether the dotted `key` is one of `parent_keys`, or is nested in one."""
    return any(f"{key}.".startswith(f"{parent_key}.") for parent_key in parent_keys)


def iterate_leaves(node: object, key: str = "") -> Iterator[tuple[str, object]]:
    """Yield the dotted key and the value of each leaf. A dot within a name is replaced, so it adds no level."""
    if not isinstance(node, dict | list | tuple):
        yield key, node
        return
    for name, child in node.items() if isinstance(node, dict) else enumerate(node):
        name = str(name).replace(".", "_") or "_"
        yield from iterate_leaves(child, f"{key}.{name}" if key else name)


def find_differences(old_value: object, new_value: object, key: str = "") -> Iterator[Difference]:
    if isinstance(old_value, dict) and isinstance(new_value, dict):
        # A setting that `old_value` predates has its default in `new_value`. Keys within env.kwargs have no defaults.
        has_defaults = "." not in key
        for name in old_value if has_defaults else old_value | new_value:
            yield from find_differences(old_value.get(name), new_value.get(name), f"{key}.{name}".lstrip("."))
    elif old_value != new_value:
        yield Difference(key, old_value, new_value)
