"""Spaces as plain data, which a checkpoint can hold without pickle."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces


def serialize_space(space: Space[Any]) -> dict[str, Any]:
    """A space that no encoder reads, such as `Text`, is stored as the kind "unread", without its parameters."""
    dtype = str(space.dtype)
    match space:
        case spaces.Dict():
            return {"kind": "Dict", "items": [[key, serialize_space(child)] for key, child in space.spaces.items()]}
        case spaces.Tuple():
            return {"kind": "Tuple", "items": [serialize_space(child) for child in space.spaces]}
        case spaces.Box():
            shape = [int(length) for length in space.shape]
            return {
                "kind": "Box",
                "low": _serialize_bound(space.low),
                "high": _serialize_bound(space.high),
                "shape": shape,
                "dtype": dtype,
            }
        case spaces.Discrete():
            return {"kind": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": dtype}
        case spaces.MultiDiscrete():
            return {"kind": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist(), "dtype": dtype}
        case spaces.MultiBinary():
            return {"kind": "MultiBinary", "shape": [int(length) for length in space.shape]}
    return {"kind": "unread"}


def deserialize_space(data: dict[str, Any]) -> Space[Any]:
    dtype = np.dtype(data.get("dtype")).type
    match data["kind"]:
        case "Dict":
            return spaces.Dict([(key, deserialize_space(child)) for key, child in data["items"]])
        case "Tuple":
            return spaces.Tuple([deserialize_space(child) for child in data["items"]])
        case "Box":
            low, high = (np.full(data["shape"], data[side], dtype) for side in ("low", "high"))
            return spaces.Box(low, high, dtype=dtype)
        case "Discrete":
            return spaces.Discrete(data["n"], start=data["start"], dtype=dtype)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], start=data["start"], dtype=dtype)
        case "MultiBinary":
            return spaces.MultiBinary(data["shape"])
    return Space()


def _serialize_bound(values: np.ndarray) -> Any:
    """Return one number if all `values` are equal, and otherwise nested lists."""
    values = values.astype(np.float64) if values.dtype.kind == "f" else values
    unique_values = np.unique(values)
    return unique_values.item() if unique_values.size == 1 else values.tolist()
