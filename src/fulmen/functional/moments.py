"""Means and variances that can be merged across batches and across ranks."""

from typing import NamedTuple, Self

import numpy as np


class Moments(NamedTuple):
    sample_count: float
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def create_empty(cls, size: int) -> Self:
        return cls(0.0, np.zeros(size), np.ones(size))

    @classmethod
    def from_array(cls, statistics: np.ndarray) -> Self:
        """The inverse of `convert_to_array`. The mean and the variance are views of `statistics`."""
        size = len(statistics) // 2
        return cls(float(statistics[0]), statistics[1 : size + 1], statistics[size + 1 :])

    def convert_to_array(self) -> np.ndarray:
        """Concatenate the sample count, the mean and the variance. Checkpoints store this layout."""
        return np.concatenate([[self.sample_count], self.mean, self.variance])

    def merge(self, other: "Moments") -> "Moments":
        """Apply the pairwise update of Chan, Golub and LeVeque, which stays accurate when the mean is far from 0."""
        if not other.sample_count:
            return self
        if not self.sample_count:
            return other
        sample_count = self.sample_count + other.sample_count
        own_weight, other_weight = self.sample_count / sample_count, other.sample_count / sample_count
        delta = other.mean - self.mean
        variance = self.variance + other_weight * (other.variance - self.variance + own_weight * np.square(delta))
        return Moments(sample_count, self.mean + other_weight * delta, variance)
