"""Proportional prioritisation (Schaul et al. 2016) over the slots of a buffer."""

import numpy as np

from fulmen.buffers.sum_tree import SumTree
from fulmen.errors import NonFiniteError
from fulmen.functional.kernels import compile_kernel
from fulmen.functional.schedules import interpolate_linearly

BYTES_PER_SLOT = 18  # a leaf, its share of the inner nodes, and a generation


class Priorities:
    """A slot's sampling weight is `(priority + epsilon) ** alpha`.

    A slot's generation counts how often it was overwritten. A handle encodes a slot and its generation at the time of
    sampling, so an update for a row that has since been replaced can be detected.
    """

    def __init__(
        self, capacity: int, alpha: float, beta: float, beta_end: float, epsilon: float, tracks_maximum: bool = False
    ) -> None:
        self.capacity, self.alpha, self.beta, self.beta_end, self.epsilon = capacity, alpha, beta, beta_end, epsilon
        self.tree = SumTree(capacity)
        self._maximum_tree = SumTree(capacity, tracks_maximum=True) if tracks_maximum else None
        self.generations = np.zeros(capacity, np.int64)

    @property
    def max_weight(self) -> float:
        """The largest current sampling weight. It requires `tracks_maximum`."""
        assert self._maximum_tree is not None
        return self._maximum_tree.total

    def compute_weights(self, priorities: np.ndarray, row_count: int) -> np.ndarray:
        """Return the sampling weights. Raise for priorities that would corrupt the tree."""
        priorities = np.asarray(priorities, np.float64)
        if priorities.shape != (row_count,):
            raise ValueError(
                f"There should be {row_count} priorities, one per row, but their shape is {priorities.shape}."
            )
        if not _are_priorities_valid(priorities):
            if not np.isfinite(priorities).all():
                raise NonFiniteError("A priority is not finite. If it is a TD error, learning has diverged.")
            raise ValueError(f"A priority is negative: {priorities.min()}. Pass absolute TD errors.")
        return (priorities + self.epsilon) ** self.alpha

    def reassign_slots(self, slots: np.ndarray, weights: np.ndarray) -> None:
        """Set the weights of slots that were overwritten or evicted, and invalidate the handles to them."""
        self.generations[slots] += 1
        self._set_weights(slots, weights)

    def update_weights(self, handles: np.ndarray, priorities: np.ndarray) -> np.ndarray:
        """Set and return the weights of the handles that are still valid."""
        weights = self.compute_weights(priorities, len(handles))
        slots, weights = _drop_stale_handles(np.asarray(handles), weights, self.generations)
        self._set_weights(slots, weights)
        return weights

    def sample_slots(self, count: int, rng: np.random.Generator, progress: float) -> tuple[np.ndarray, np.ndarray]:
        """Return a stratified sample of slots, and their importance weights, scaled so that the largest is 1."""
        slots = self.tree.find_indices((np.arange(count) + rng.random(count)) / count)
        weights = self.tree.leaves[slots]
        beta = interpolate_linearly(self.beta, self.beta_end, progress)
        return slots, ((weights.min() / weights) ** beta).astype(np.float32)

    def make_handles(self, slots: np.ndarray) -> np.ndarray:
        return self.generations[slots] * self.capacity + slots

    def list_arrays(self, slot_count: int) -> list[np.ndarray]:
        """Return views of the first `slot_count` slots. After filling them, call `rebuild_trees`."""
        return [self.tree.leaves[:slot_count], self.generations[:slot_count]]

    def rebuild_trees(self, slot_count: int) -> None:
        self._set_weights(np.arange(slot_count), self.tree.leaves[:slot_count].copy())

    def _set_weights(self, slots: np.ndarray, weights: np.ndarray) -> None:
        self.tree.set_weights(slots, weights)
        if self._maximum_tree is not None:
            self._maximum_tree.set_weights(slots, weights)


@compile_kernel
def _are_priorities_valid(priorities: np.ndarray) -> bool:
    return bool(np.all((priorities >= 0) & (priorities < np.inf)))


@compile_kernel
def _drop_stale_handles(
    handles: np.ndarray, weights: np.ndarray, generations: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    slots = handles % len(generations)
    is_current = generations[slots] == handles // len(generations)
    return slots[is_current], weights[is_current]
