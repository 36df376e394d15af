"""Converting action masks, in the forms that envs give them, to flat rows of booleans."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fulmen.errors import UsageError
from fulmen.spaces.arrays import convert_to_array
from fulmen.spaces.parts import LeafSpec


class MaskReader:
    """A mask row has `size` entries: one for each value of each discrete action element, in order."""

    def __init__(self, action_parts: Sequence[LeafSpec]) -> None:
        self.parts = [part for part in action_parts if not part.is_box]
        if not self.parts:
            raise UsageError("An action_mask needs discrete actions.")
        self.choice_counts = np.concatenate([part.choice_counts for part in self.parts])
        self.offsets = np.cumsum(self.choice_counts) - self.choice_counts
        self.size = int(self.choice_counts.sum())

    def read_mask(self, mask: Any, *, final: bool) -> np.ndarray:
        """Return one row. With `final`, for an episode's last observation, `mask` may be None or allow no action."""
        if mask is None:
            if final:
                return np.ones(self.size, bool)
            raise UsageError("The env uses an action_mask, but none came with a step that needs an action.")
        row = self._flatten_mask(mask)
        has_allowed_value = np.logical_or.reduceat(row, self.offsets)
        if has_allowed_value.all():
            return row
        if final:
            return row | np.repeat(~has_allowed_value, self.choice_counts)
        raise UsageError(
            f"The action_mask {row.astype(int)} allows no action, on a step that needs one. "
            "End the episode there, or allow an action that does nothing."
        )

    def read_batch(self, masks: Any, batch_size: int) -> np.ndarray:
        """Return [batch_size, size]. `masks` is a list of masks, or one mask with a batch axis on each array."""
        if hasattr(masks, "shape") and tuple(masks.shape) == (batch_size, self.size):
            rows = convert_to_array(masks) != 0
            if np.logical_or.reduceat(rows, self.offsets, axis=1).all():
                return rows
        flat_masks = [self.read_mask(mask, final=False) for mask in _unbatch_masks(masks, batch_size)]
        return np.array(flat_masks, bool).reshape(batch_size, self.size)

    def _flatten_mask(self, mask: Any) -> np.ndarray:
        if self.parts[0].path and isinstance(mask, Mapping | tuple):
            return np.concatenate([_flatten_part_mask(part, _select_part_mask(part, mask)) for part in self.parts])
        if len(self.parts) == 1:
            return _flatten_part_mask(self.parts[0], mask)
        return _convert_to_booleans(_flatten_values(mask), self.size)


def _unbatch_masks(masks: Any, batch_size: int) -> Sequence[Any]:
    if masks is None:
        return [None] * batch_size
    if isinstance(masks, Mapping):
        children = {key: _unbatch_masks(child, batch_size) for key, child in masks.items()}
        return [{key: rows[index] for key, rows in children.items()} for index in range(batch_size)]
    if isinstance(masks, tuple):
        return list(zip(*(_unbatch_masks(child, batch_size) for child in masks), strict=True))
    rows = masks if isinstance(masks, list) else list(np.atleast_1d(convert_to_array(masks)))
    if len(rows) != batch_size:
        raise UsageError(f"The action_mask has {len(rows)} rows, but the batch has {batch_size} observations.")
    return rows


def _select_part_mask(part: LeafSpec, mask: Any) -> Any:
    for key in part.path:
        if mask is not None:
            mask = mask.get(key) if isinstance(mask, Mapping) else mask[key]
    return mask


def _flatten_part_mask(part: LeafSpec, mask: Any) -> np.ndarray:
    size = int(part.choice_counts.sum())
    if mask is None:
        return np.ones(size, bool)
    values = _flatten_values(mask)
    if part.is_binary and values.size == part.size:  # Gymnasium's form: 0 and 1 force a value, 2 allows both
        return np.stack([values != 1, values != 0], axis=1).reshape(-1)
    return _convert_to_booleans(values, size)


def _flatten_values(mask: Any) -> np.ndarray:
    if isinstance(mask, tuple | list) and len(mask) and not np.isscalar(mask[0]):
        return np.concatenate([_flatten_values(child) for child in mask])
    return convert_to_array(mask).reshape(-1)


def _convert_to_booleans(values: np.ndarray, expected_size: int) -> np.ndarray:
    if values.size != expected_size:
        raise UsageError(
            f"The action_mask has {values.size} entries, but the action space has {expected_size} choices."
        )
    return values != 0
