"""One rank's statistics of observations and rewards, between their merges into the normalisers."""

import functools
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fulmen.buffers.steps import Steps
from fulmen.functional.accumulators import (
    accumulate_observations,
    accumulate_rewards,
    compute_extremes,
    compute_moments,
    compute_reward_columns,
)
from fulmen.functional.moments import Moments
from fulmen.nn.normalizer import ObsNormalizer
from fulmen.nn.reward_normalizer import COLUMNS, RETURN, RewardNormalizer, make_empty_extremes
from fulmen.runtime.clock import count_crossings
from fulmen.runtime.ranks import Ranks

_MAX_MERGE_PERIOD = 1000
_MERGE_PERIOD_PER_ENV = 16
_MAX_UNREAD_COUNT = 64
_MAX_CHUNK_ELEMENTS = 2**24  # bounds the float64 temporaries on a device


def is_merge_due(steps_before: int, steps_after: int, num_envs: int = 1) -> bool:
    """Statistics of few samples go stale quickly, so the period is at most an eighth of one rank's step count.

    Its upper limit grows with `num_envs`, so that a merge does not follow each step of thousands of envs.
    """
    max_period = max(_MAX_MERGE_PERIOD, _MERGE_PERIOD_PER_ENV * num_envs)
    period = min(1 << max(steps_after.bit_length() - 4, 0), max_period)
    return count_crossings(steps_before, steps_after, period) > 0


class _PendingMoments:
    """The moments of the rows since the last merge. Those of rows on a device stay there until `read_array`."""

    def __init__(self, size: int) -> None:
        self.host_array = Moments.create_empty(size).convert_to_array()
        self._unread: list[Tensor] = []

    def add_device_rows(self, rows: Tensor, skipped: Tensor) -> None:
        if len(self._unread) == _MAX_UNREAD_COUNT:
            self.read_array()
        self._unread.append(compute_moments(rows, skipped))

    def read_array(self) -> np.ndarray:
        """Return `host_array`, with all rows included. The time of a read has no effect on later results."""
        if self._unread:
            arrays = [self.host_array, *torch.stack(self._unread).numpy(force=True)]
            self.host_array[:] = functools.reduce(Moments.merge, map(Moments.from_array, arrays)).convert_to_array()
            self._unread.clear()
        return self.host_array

    def pop_moments(self, ranks: Ranks) -> Moments:
        """Return the moments over all ranks, and start empty."""
        arrays = ranks.gather_tensors(torch.from_numpy(self.read_array())).numpy()
        self.host_array[:] = Moments.create_empty(len(self.host_array) // 2).convert_to_array()
        return functools.reduce(Moments.merge, map(Moments.from_array, arrays))


class ObsStatistics:
    """Without a normaliser, or with one that has no parts, every method is a no-op."""

    def __init__(self, normalizer: ObsNormalizer | None, ranks: Ranks) -> None:
        self.normalizer, self.ranks = normalizer, ranks
        names, sizes = (normalizer.names, normalizer.sizes) if normalizer else ((), ())
        self._first_columns = dict(zip(names, itertools.accumulate(sizes, initial=0), strict=False))
        self._pending, self._size = _PendingMoments(sum(sizes)), sum(sizes)
        self.is_uninitialized = False
        if normalizer and names and not normalizer.moments.sample_count:
            self.is_uninitialized = True
            normalizer.update_transform()  # the networks see zeros rather than inputs in unknown units

    def add_steps(self, steps: Steps) -> None:
        if self._first_columns and not steps.is_on_host:
            self._add_device_steps(steps)
            return
        for name, first_column in self._first_columns.items():
            arrays = steps.arrays
            part = arrays.obs[name]
            part = part.astype(np.float32) if part.dtype.char == "e" else part  # Numba has no float16
            accumulate_observations(self._pending.host_array, first_column, part, arrays.skipped)

    def _add_device_steps(self, steps: Steps) -> None:
        parts = [steps.obs[name].reshape(steps.row_count, -1) for name in self._first_columns]
        skipped, chunk_size = steps.skipped.flatten(), max(_MAX_CHUNK_ELEMENTS // self._size, 1)
        for start in range(0, steps.row_count, chunk_size):
            chunk = slice(start, start + chunk_size)
            self._pending.add_device_rows(torch.cat([part[chunk].double() for part in parts], dim=1), skipped[chunk])

    def merge_pending(self) -> None:
        """A collective: all ranks must call it at the same step."""
        if self.normalizer and self._first_columns:
            self.normalizer.merge_moments(self._pending.pop_moments(self.ranks))
            self.is_uninitialized = False

    def state_dict(self) -> dict[str, Any]:
        return {"unmerged": self._pending.read_array()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "unmerged" in state:  # format 1 has none for on-policy algorithms
            self._pending.read_array()[:] = state["unmerged"]


class RewardStatistics:
    """Without a normaliser, every method is a no-op."""

    offset: float
    scale: float
    _min_return: float
    _max_return: float

    def __init__(self, normalizer: RewardNormalizer | None, ranks: Ranks, collector_count: int, num_envs: int) -> None:
        self.normalizer, self.ranks = normalizer, ranks
        self.running_returns = np.zeros((collector_count, num_envs))
        self._pending, self.extremes = _PendingMoments(len(COLUMNS)), make_empty_extremes()
        self._device_state: tuple[Tensor, Tensor] | None = None
        """For steps on a device, the current `running_returns` and `extremes`."""
        self._read_normalizer()

    def _read_normalizer(self) -> None:
        self.offset, self.scale, self._min_return, self._max_return = 0.0, 1.0, -np.inf, np.inf
        if self.normalizer is not None:
            self.offset, self.scale = self.normalizer.transform.tolist()
            self._min_return, self._max_return = self.normalizer.extremes[:, RETURN].tolist()

    def add_steps(self, steps: Steps, collector_index: int, gamma: float) -> None:
        if self.normalizer is None:
            return
        if not steps.is_on_host:
            self._add_device_steps(steps, collector_index, gamma)
        else:
            arrays = steps.arrays
            accumulate_rewards(
                self._pending.host_array,
                self.extremes,
                self.running_returns[collector_index],
                arrays.reward,
                arrays.terminated,
                arrays.reset,
                arrays.skipped,
                gamma,
            )

    def _add_device_steps(self, steps: Steps, collector_index: int, gamma: float) -> None:
        if self._device_state is None:
            device = steps.reward.device
            self._device_state = torch.tensor(self.running_returns).to(device), torch.tensor(self.extremes).to(device)
        running_returns, extremes = self._device_state
        rows = compute_reward_columns(
            running_returns[collector_index], steps.reward, steps.terminated, steps.reset, gamma
        ).flatten(0, 1)
        skipped = steps.skipped.flatten()
        self._pending.add_device_rows(rows, skipped)
        low, high = compute_extremes(rows, skipped)
        extremes[0].clamp_(max=low)
        extremes[1].clamp_(min=high)

    def _read_extremes(self) -> np.ndarray:
        if self._device_state is not None:
            self.extremes[:] = self._device_state[1].numpy(force=True)
        return self.extremes

    def has_first_variation(self) -> bool:
        """Whether all merged returns are equal and a pending one differs, as at a sparse task's first reward.

        A collective until then. The scale is a placeholder, so the merge must precede the next update.
        """
        if self._min_return < self._max_return:
            return False
        low, high = self._read_extremes()[:, RETURN]
        return self.ranks.reduce_any(bool(low < self._min_return or high > self._max_return))[0]

    def merge_pending(self) -> None:
        """A collective: all ranks must call it at the same step."""
        if self.normalizer is not None:
            extremes = self.ranks.gather_tensors(torch.from_numpy(self._read_extremes())).flatten(0, 1).numpy()
            self.normalizer.update_statistics(self._pending.pop_moments(self.ranks), extremes)
            self._read_normalizer()

    def state_dict(self) -> dict[str, Any]:
        if self._device_state is not None:
            self.running_returns[:] = self._device_state[0].numpy(force=True)
        return {
            "running_returns": self.running_returns,
            "unmerged_rewards": self._pending.read_array(),
            "reward_extremes": self._read_extremes(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Format 1 lacks some of the keys, and a resumed run may have another number of actors."""
        for key, array in self.state_dict().items():
            if key in state and state[key].shape == array.shape:
                array[:] = state[key]
        self._device_state = None
