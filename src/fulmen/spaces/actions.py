"""The mapping from an env's actions to a policy's, which `fulmen.nn.actions` inverts."""

import numpy as np

from fulmen.spaces.layout import Spaces
from fulmen.spaces.parts import LeafSpec

_MAX_EXACT_INTEGER = 2.0**53  # in float64


def get_box_bounds(part: LeafSpec) -> tuple[np.ndarray, np.ndarray]:
    """Return the bounds in float64. Integer bounds are limited, so that rounding cannot move them outside the space."""
    low, high = part.low.astype(np.float64), part.high.astype(np.float64)
    if np.dtype(part.space.dtype).kind == "f":
        return low, high
    return low.clip(min=-_MAX_EXACT_INTEGER), high.clip(max=_MAX_EXACT_INTEGER)


def compute_box_scale(part: LeafSpec) -> tuple[np.ndarray, np.ndarray]:
    """Return `center` and `radius` of a Box part, such that the env's action is `center + radius * policy's action`."""
    is_integer = np.dtype(part.space.dtype).kind != "f"
    low, high = get_box_bounds(part)
    finite_low, finite_high = np.where(part.is_bounded, low, -1), np.where(part.is_bounded, high, 1)
    radius = (finite_high - finite_low) / 2 + 0.5 * is_integer  # each bound gets a full rounding interval
    center = np.where(part.is_bounded, (finite_low + finite_high) / 2, np.zeros_like(low).clip(low, high))
    return center, radius


def encode_actions(actions: np.ndarray, part: LeafSpec) -> np.ndarray:
    """Convert one part of an env's actions, as [rows, part.size], to a policy's units."""
    if not part.is_box:
        return actions - part.low
    center, radius = compute_box_scale(part)
    return (actions - center) / np.where(radius > 0, radius, 1)


def compute_action_bounds(spaces: Spaces) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return, for each element of a policy's action, its minimum, its maximum, and whether it is an index."""
    max_indices = [part.choice_counts - 1 for part in spaces.action_parts if not part.is_box]
    box_limits = [np.where(part.is_bounded, 1.0, np.inf) for part in spaces.action_parts if part.is_box]
    high = np.concatenate(max_indices + box_limits)
    is_index = np.arange(len(high)) < sum(map(len, max_indices))
    return np.where(is_index, 0, -high), high, is_index
