"""Functions over nested records: dicts, tuples, NamedTuples and dataclasses. Anything else but None is a leaf."""

import dataclasses
from collections.abc import Callable
from typing import Any


def map_leaves(function: Callable[..., Any], record: Any, *others: Any) -> Any:
    """Return `record` with each leaf replaced by `function(leaf, *matching leaves of others)`. None stays None."""
    if isinstance(record, dict):
        return {key: map_leaves(function, record[key], *(other[key] for other in others)) for key in record}
    if isinstance(record, tuple):
        make_tuple = getattr(record, "_make", tuple)
        return make_tuple([map_leaves(function, *fields) for fields in zip(record, *others, strict=True)])
    if record is None:
        return None
    if hasattr(record, "__dataclass_fields__"):
        names = [field.name for field in dataclasses.fields(record) if field.init]
        fields = ({name: getattr(item, name) for name in names} for item in (record, *others))
        return type(record)(**map_leaves(function, *fields))
    return function(record, *others)
