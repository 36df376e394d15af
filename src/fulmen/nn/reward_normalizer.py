"""An affine change of the units of values that leaves the optimal policy unchanged."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fulmen.compilation.traceable import traceable
from fulmen.functional.moments import Moments
from fulmen.nn.normalizer import MAX_STANDARD_SCORE, RunningMoments

RETURN, REWARD, DISCOUNT_COMPLEMENT = COLUMNS = range(3)

# Returns whose mean is further from 0 than this many standard deviations are centred.
_MAX_MEAN_OVER_STD = 5.0
# Only a reward that the statistics do not include yet can reach this bound.
_MAX_NORMALIZED_REWARD = 1000.0


def normalize_reward(reward: Any, discount: Any, offset: Any, scale: Any) -> Any:
    """Return the reward whose value function is `(value - offset) / scale`, for arrays or tensors.

    The offset is potential-based shaping with a constant potential (Ng et al. 1999). Unlike subtracting the mean
    reward, it does not change the incentive to end an episode.
    """
    return ((reward - offset * (1 - discount)) / scale).clip(-_MAX_NORMALIZED_REWARD, _MAX_NORMALIZED_REWARD)


def make_empty_extremes() -> np.ndarray:
    """Return [2, columns]: the minimum and the maximum of no values, which are +inf and -inf."""
    return np.full((2, len(COLUMNS)), [[np.inf], [-np.inf]])


@traceable
class RewardNormalizer(RunningMoments):
    """Statistics of the columns of `accumulate_rewards`, and the `transform` (offset, scale) derived from them.

    The scale is the standard deviation of the discounted return (Engstrom et al. 2020) or, with `per_step`, the root
    mean square of the reward. Outliers are not clipped: the scale is at least the largest deviation divided by
    `MAX_STANDARD_SCORE`. `packed` has the return's column alone, as in format 1, and `step_moments` has the other two.
    """

    extremes: Tensor
    transform: Tensor

    def __init__(self, per_step: bool) -> None:
        super().__init__(1)
        self.per_step, self.step_moments = per_step, RunningMoments(len(COLUMNS) - 1)
        self.register_buffer("extremes", torch.from_numpy(make_empty_extremes()))
        self.register_buffer("transform", torch.tensor([0.0, 1.0]))
        self.register_load_state_dict_pre_hook(_add_format_1_defaults)

    def update_statistics(self, moments: Moments, extremes: np.ndarray) -> None:
        """Merge new statistics. `extremes` holds the minima and maxima of any number of ranks, as rows."""
        for running, columns in ((self, slice(REWARD)), (self.step_moments, slice(REWARD, None))):
            running.merge_moments(Moments(moments.sample_count, moments.mean[columns], moments.variance[columns]))
        low, high = self.extremes.cpu().numpy()
        low, high = np.minimum(low, extremes[0::2].min(0)), np.maximum(high, extremes[1::2].max(0))
        self.extremes.copy_(torch.from_numpy(np.stack([low, high])))
        if self.step_moments.moments.sample_count:
            self.transform.copy_(torch.tensor(self._compute_transform(low, high)))

    def _compute_transform(self, low: np.ndarray, high: np.ndarray) -> tuple[float, float]:
        """Return (offset, scale), given each column's minimum `low` and maximum `high`."""
        returns, steps = self.moments, self.step_moments.moments
        mean, variance = np.append(returns.mean, steps.mean), np.append(returns.variance, steps.variance)
        return_std = math.sqrt(variance[RETURN])
        if not return_std:
            return 0.0, abs(mean[RETURN]) or 1.0

        offset, excess_mean = 0.0, abs(mean[RETURN]) - _MAX_MEAN_OVER_STD * return_std
        if excess_mean > 0 and mean[DISCOUNT_COMPLEMENT]:
            constant_value = mean[REWARD] / mean[DISCOUNT_COMPLEMENT]  # the TD fixed point of a constant critic
            offset = constant_value * excess_mean / abs(mean[RETURN])
        shaped_mean = mean[REWARD] - offset * mean[DISCOUNT_COMPLEMENT]
        max_deviation = np.maximum(high - mean, mean - low)
        if self.per_step:
            mean_square = shaped_mean**2 + variance[REWARD] + offset**2 * variance[DISCOUNT_COMPLEMENT]
            return offset, max(math.sqrt(mean_square), max_deviation[REWARD] / MAX_STANDARD_SCORE)
        return offset, max(
            return_std, max_deviation[RETURN] / MAX_STANDARD_SCORE, abs(shaped_mean) / MAX_STANDARD_SCORE
        )


def _add_format_1_defaults(normalizer: RewardNormalizer, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Format 1 has only the return's moments, and divided by their standard deviation."""
    if (packed := state_dict.get(f"{prefix}packed")) is not None:
        state_dict.setdefault(f"{prefix}transform", torch.tensor([0.0, math.sqrt(float(packed[-1]) + 1e-8)]))
        state_dict.setdefault(f"{prefix}extremes", torch.from_numpy(make_empty_extremes()))
        state_dict.setdefault(f"{prefix}step_moments.packed", RunningMoments(len(COLUMNS) - 1).packed)
