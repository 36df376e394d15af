"""Statistics for few seeds, after Agarwal et al. 2021. Runs lie along the last axis."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_RESAMPLE_COUNT = 2000
_MAX_CHUNK_ELEMENTS = 2**22


class Estimate(NamedTuple):
    """A value with its 95% interval. One run gives no interval."""

    value: Any
    low: Any = None
    high: Any = None


def compute_mean(scores: np.ndarray) -> np.ndarray:
    return scores.mean(-1)


def compute_interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Return the mean without the lowest and the highest quarter, each rounded down to whole runs."""
    count = scores.shape[-1]
    return np.sort(scores, -1)[..., count // 4 : count - count // 4].mean(-1)


def compute_improvement_probability(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the probability that a score of `first` exceeds a score of `second`. A tie counts as one half."""
    return 0.5 + 0.5 * np.sign(first[..., :, None] - second[..., None, :]).mean((-2, -1))


def bootstrap_estimate(statistic: Callable[..., np.ndarray], *samples: np.ndarray) -> Estimate:
    """Return `statistic(*samples)` with its percentile-bootstrap interval. The resampling has a fixed seed."""
    value = statistic(*samples)
    if min(sample.shape[-1] for sample in samples) < 2:
        return Estimate(value)
    rng = np.random.default_rng(0)
    element_count = _RESAMPLE_COUNT * math.prod(sample.size for sample in samples)
    chunk_count = min(1 + element_count // _MAX_CHUNK_ELEMENTS, _RESAMPLE_COUNT)
    values = []
    for chunk in np.array_split(np.arange(_RESAMPLE_COUNT), chunk_count):
        resamples = [_resample_runs(sample, len(chunk), rng) for sample in samples]
        values.append(statistic(*resamples))
    return Estimate(value, *np.percentile(np.concatenate(values, axis=-1), [2.5, 97.5], axis=-1))


def _resample_runs(sample: np.ndarray, resample_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return [..., resample_count, runs], drawn with replacement from the last axis of `sample`."""
    run_count = sample.shape[-1]
    return sample[..., rng.integers(run_count, size=(resample_count, run_count))]
