"""Conversion of rows that a user made to the format in which training stores them.

In that stored format, an observation is a dict with one array per part, and an action is a policy's float32 row:
zero-based indices first, then Box elements, with both bounds mapped to -1 and 1. Rows whose observation is a plain
array are in the env's format instead, so their actions are what `env.step` took.
"""

import math

import numpy as np

from fulmen.buffers.table import Columns, ColumnSpec, Schema, is_obs_column
from fulmen.errors import UsageError
from fulmen.spaces import Spaces
from fulmen.spaces.actions import compute_action_bounds, encode_actions
from fulmen.spaces.parts import describe_space

_BOUND_TOLERANCE = 1e-4


def convert_columns(columns: Columns, schema: Schema, spaces: Spaces) -> Columns:
    """Return `columns` in the stored format of `spaces`, which `schema` describes, or raise a `UsageError`."""
    is_env_format = "obs" in columns
    if is_env_format and len(spaces.stored_parts) > 1:
        raise UsageError(
            "The observations in the replay buffer are plain arrays, but the env's have the parts "
            f"{[part.name for part in spaces.stored_parts]}. Pass dicts with these keys."
        )

    converted = {}
    for name, spec in schema.columns.items():
        source_name = name.partition("/")[0] if is_env_format else name
        if source_name not in columns:
            keys = [key.removeprefix("obs/") for key in columns if key.startswith("obs/")]
            raise UsageError(
                f"The observations in the replay buffer have the keys {keys}, but the env's have the parts "
                f"{[part.name for part in spaces.stored_parts]}."
            )
        rows = columns[source_name]
        if name == "action":
            rows = _convert_actions(rows, spaces, is_env_format)
        elif name == "state" and not rows.size:  # blocks without a recurrent state start from the initial one
            rows = np.zeros((len(rows), *spec.shape), spec.dtype)
        converted[name] = _cast_rows(rows, spec, source_name)
    return converted


def check_action_range(actions: np.ndarray, spaces: Spaces) -> None:
    """Raise a `UsageError` unless a policy for `spaces` can output every row of `actions`."""
    low, high, is_index = compute_action_bounds(spaces)
    is_invalid = (actions < low - _BOUND_TOLERANCE) | (actions > high + _BOUND_TOLERANCE)
    is_invalid |= is_index & (actions != actions.round())
    if is_invalid.any():
        row, element = np.argwhere(is_invalid)[0]
        expected = "an integer" if is_index[element] else "a number"
        raise UsageError(
            f"An action in the replay buffer is outside the action space {describe_space(spaces.action)}: in the "
            f"policy's units, its element {element} is {actions[row, element]:g}, and {expected} from "
            f"{low[element]:g} to {high[element]:g} is expected. Actions are converted from the env's units only if "
            "obs is a plain array."
        )


def _convert_actions(actions: np.ndarray, spaces: Spaces, is_env_format: bool) -> np.ndarray:
    if math.prod(actions.shape[1:]) != spaces.action_size:
        raise UsageError(
            f"An action in the replay buffer has the shape {actions.shape[1:]}, but the action space "
            f"{describe_space(spaces.action)} has {spaces.action_size} elements."
        )
    actions = actions.reshape(len(actions), spaces.action_size)
    if is_env_format and len(spaces.action_parts) == 1:
        actions = encode_actions(actions, spaces.action_parts[0])
    check_action_range(actions, spaces)
    return actions


def _cast_rows(rows: np.ndarray, spec: ColumnSpec, name: str) -> np.ndarray:
    if rows.shape[1:] != spec.shape:
        has_frames = is_obs_column(name) and rows.shape[1:] == spec.shape[1:]
        raise UsageError(
            f"{name} has the shape {rows.shape[1:]} in the replay buffer, and training needs {spec.shape}."
            + (" With env.frame_stack, pass whole stacks." if has_frames else "")
        )
    with np.errstate(invalid="ignore", over="ignore"):
        cast = rows.astype(spec.dtype, copy=False)
    is_invalid = ~np.isfinite(cast) if spec.dtype.kind == "f" else cast != rows
    if is_invalid.any():
        raise UsageError(
            f"{name} has the value {rows[is_invalid][0]} in the replay buffer, and training needs finite {spec.dtype} "
            "values."
        )
    return cast
