"""Sampling of indices in proportion to their weights, in O(log N)."""

import math

import numpy as np

from fulmen.functional.kernels import compile_kernel

_BRANCHING_FACTOR = 8  # a node's float64 children fill one cache line


class SumTree:
    """Each node is recomputed from its children and never incremented, so rounding errors do not accumulate.

    With `tracks_maximum`, a node holds the maximum of its children instead of their sum.
    """

    def __init__(self, size: int, tracks_maximum: bool = False) -> None:
        self.tracks_maximum = tracks_maximum
        level_sizes = [size]
        while len(level_sizes) == 1 or level_sizes[-1] > 1:
            level_sizes.append(math.ceil(level_sizes[-1] / _BRANCHING_FACTOR))
        padded_sizes = [math.ceil(level_size / _BRANCHING_FACTOR) * _BRANCHING_FACTOR for level_size in level_sizes]
        self._level_offsets = np.cumsum([0, *padded_sizes[:-1]])  # from the leaves to the root
        memory = np.zeros(sum(padded_sizes) + _BRANCHING_FACTOR)
        alignment_offset = -(memory.ctypes.data // memory.itemsize) % _BRANCHING_FACTOR
        self._nodes = memory[alignment_offset:]
        self.leaves = self._nodes[:size]

    @property
    def total(self) -> float:
        """The root's value: the sum of all weights or, with `tracks_maximum`, their maximum."""
        return float(self._nodes[self._level_offsets[-1]])

    def set_weights(self, indices: np.ndarray, weights: np.ndarray) -> None:
        """If an index occurs several times, its last weight is used."""
        _set_weights(self._nodes, self._level_offsets, indices, weights, self.tracks_maximum)

    def find_indices(self, fractions: np.ndarray) -> np.ndarray:
        """Return the indices at these fractions of `total`, which must be positive. None of them has the weight 0."""
        return _find_indices(self._nodes, self._level_offsets, fractions)


@compile_kernel
def _set_weights(
    nodes: np.ndarray, level_offsets: np.ndarray, indices: np.ndarray, weights: np.ndarray, tracks_maximum: bool
) -> None:
    positions = indices.copy()
    for i in range(len(positions)):
        nodes[positions[i]] = weights[i]
    for level in range(1, len(level_offsets)):
        for i in range(len(positions)):
            positions[i] //= _BRANCHING_FACTOR
            first_child, total = level_offsets[level - 1] + positions[i] * _BRANCHING_FACTOR, 0.0
            for child in range(_BRANCHING_FACTOR):
                weight = nodes[first_child + child]
                total = max(total, weight) if tracks_maximum else total + weight
            nodes[level_offsets[level] + positions[i]] = total


@compile_kernel
def _find_indices(nodes: np.ndarray, level_offsets: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """All searches descend one level at a time, without branches, so that their cache misses overlap."""
    remainders = fractions * nodes[level_offsets[-1]]
    positions = np.zeros(len(fractions), np.int64)
    for level in range(len(level_offsets) - 2, -1, -1):
        for i in range(len(positions)):
            first_child = level_offsets[level] + positions[i] * _BRANCHING_FACTOR
            # Select the last child with a positive weight whose prefix sum is at most the remainder.
            selected_child, selected_prefix_sum, prefix_sum = 0, 0.0, 0.0
            for child in range(_BRANCHING_FACTOR):
                weight = nodes[first_child + child]
                is_candidate = (prefix_sum <= remainders[i]) & (weight > 0)
                selected_child = child if is_candidate else selected_child
                selected_prefix_sum = prefix_sum if is_candidate else selected_prefix_sum
                prefix_sum += weight
            positions[i] = positions[i] * _BRANCHING_FACTOR + selected_child
            remainders[i] -= selected_prefix_sum
    return positions
