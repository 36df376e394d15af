"""Converting state to and from the types that `torch.load(weights_only=True)` accepts."""

import collections
from typing import Any

import numpy as np
import torch

from fulmen.errors import UsageError

_TAG = "__fulmen__"


def pack_state(value: Any) -> Any:
    """Replace NumPy values, deques and sets by tagged dicts. Refuse any object that would need pickle."""
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        data = torch.from_numpy(np.ascontiguousarray(value).reshape(-1).view(np.uint8).copy())
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {_TAG: "numpy", "bytes": data, "dtype": value.dtype.str, "shape": shape}
    if isinstance(value, dict):
        return {key.item() if isinstance(key, np.generic) else key: pack_state(item) for key, item in value.items()}
    if isinstance(value, list):
        return [pack_state(item) for item in value]
    if isinstance(value, tuple):
        return tuple(pack_state(item) for item in value)
    if isinstance(value, collections.deque):
        return {_TAG: "deque", "items": pack_state(list(value)), "maxlen": value.maxlen}
    if isinstance(value, set):
        return {_TAG: "set", "items": pack_state(list(value))}
    if value is None or type(value) in (bool, int, float, str, bytes) or isinstance(value, torch.Tensor):
        return value
    raise UsageError(
        f"A checkpoint cannot hold the {type(value).__name__} {value!r:.80} without pickle. "
        "State must be made of numbers, text, arrays, tensors, lists, tuples, sets and dicts."
    )


def unpack_state(value: Any) -> Any:
    """The inverse of `pack_state`."""
    if isinstance(value, list | tuple):
        return type(value)(unpack_state(item) for item in value)
    if not isinstance(value, dict):
        return value
    match value.get(_TAG):
        case "numpy":
            array = np.frombuffer(value["bytes"].cpu().numpy(), value["dtype"]).copy()
            return array[0] if value["shape"] is None else array.reshape(value["shape"])
        case "deque":
            return collections.deque(unpack_state(value["items"]), value["maxlen"])
        case "set":
            return set(unpack_state(value["items"]))
    return {key: unpack_state(item) for key, item in value.items()}
