"""Detecting observations, such as timestamps, whose changes are lost when they are rounded to float32."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fulmen.errors import UsageError
from fulmen.spaces.parts import LeafSpec

_CHECKED_SAMPLE_COUNTS = (64, 256)  # a float32 timestamp in seconds changes once in 128 s
_MAX_PART_SIZE = 2**12  # larger parts are images, whose samples would take much memory
_MIN_MAGNITUDE = 1000  # below this, changes that float32 drops are taken for a simulator's numerical noise
_MIN_LOST_CHANGES = 8
_MIN_LOST_FRACTION = 0.25
_MAX_LEVELS = 256  # an element whose range spans more float32 values than this stays informative


class PrecisionCheck:
    """Raises a `UsageError` if float32 loses the changes in the first observations of one env.

    A 64-bit part avoids the rounding only if it `is_normalized`, since the normaliser subtracts its mean in float64.
    """

    def __init__(self, parts: Sequence[LeafSpec], is_normalized: bool) -> None:
        boxes = [part for part in parts if part.is_box and part.dtype.itemsize > 1 and part.size <= _MAX_PART_SIZE]
        self.samples: dict[LeafSpec, list[np.ndarray]] = {
            part: [] for part in boxes if not (is_normalized and part.needs_float64)
        }
        self.sample_count, self.is_active = 0, bool(self.samples)

    def add_observation(self, obs: Any) -> None:
        self.sample_count += 1
        for part, samples in self.samples.items():
            samples.append(np.array(part.extract_value(obs), np.float64).reshape(-1))
            if self.sample_count in _CHECKED_SAMPLE_COUNTS:
                _check_part_precision(part, np.stack(samples))
        if self.sample_count == max(_CHECKED_SAMPLE_COUNTS):
            self.samples, self.is_active = {}, False


def _check_part_precision(part: LeafSpec, values: np.ndarray) -> None:
    dtype = np.dtype(np.float16 if part.dtype == np.float16 else np.float32)
    with np.errstate(all="ignore"):  # the collector reports non-finite values
        rounded, magnitude, extent = values.astype(dtype), np.abs(values).max(axis=0), np.ptp(values, axis=0)
        spacing = np.spacing(magnitude.astype(dtype)).astype(np.float64)
        changed = np.abs(np.diff(values, axis=0)) > 16 * np.spacing(magnitude)
        lost_count = np.count_nonzero(changed & (np.diff(rounded, axis=0) == 0), axis=0)
        is_lossy = lost_count >= np.maximum(_MIN_LOST_CHANGES, _MIN_LOST_FRACTION * changed.sum(axis=0))
        is_lossy &= (magnitude >= _MIN_MAGNITUDE) & (extent < _MAX_LEVELS * spacing)
        # An env that rounds its values itself shows only the symptom: they stall, or move by one float32 value.
        largest_change = np.abs(np.diff(values, axis=0)).max(axis=0)
        is_coarse = (spacing > 1) & (rounded == values).all(axis=0) & (largest_change == spacing)
        is_lossy |= is_coarse & (1 - changed.mean(axis=0) >= _MIN_LOST_FRACTION)
    if not is_lossy.any():
        return
    index = int(is_lossy.argmax())
    fix = "set" if part.needs_float64 else "declare its Box with dtype=np.float64 and keep"
    raise UsageError(
        f"Element {index} of the observation {part.name!r} is near {magnitude[index]:.6g} and varies by "
        f"{extent[index]:.3g}, but {dtype} values are {spacing[index]:.3g} apart there, so its changes are lost. "
        f"Subtract an offset in the env, or {fix} model.normalize_obs=true."
    )
