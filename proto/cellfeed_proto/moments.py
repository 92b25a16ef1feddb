"""Means and variances that can be taken in parts and put together, with no loss to a large mean."""

from typing import NamedTuple

import numpy as np

from cellfeed_proto.native import Array


class Moments(NamedTuple):
    """Arrays of one shape. Where there is no value, all three are 0."""

    n: Array
    mean: Array
    scatter: Array  # The sum of squares about the mean.

    def merged(self, other: "Moments") -> "Moments":
        n, step = self.n + other.n, other.mean - self.mean
        weight = other.n / np.maximum(n, 1)
        with np.errstate(invalid="ignore"):
            mean = self.mean * (self.n / np.maximum(n, 1)) + other.mean * weight
            return Moments(n, mean, self.scatter + other.scatter + step**2 * self.n * weight)

    def with_zeros(self, n: Array | int) -> "Moments":
        """As many zeros are added as make `n` values."""
        n, divisor = np.broadcast_to(n, self.n.shape), np.maximum(n, 1)
        with np.errstate(invalid="ignore"):
            scatter = self.scatter + self.mean**2 * self.n * (n - self.n) / divisor
            return Moments(n, self.mean * self.n / divisor, scatter)

    def mean_and_variance(self) -> tuple[Array, Array]:
        """The variance is over n - 1, as scanpy's is. Each is NaN where there are too few values."""
        variance = self.scatter / np.maximum(self.n - 1, 1)
        return np.where(self.n > 0, self.mean, np.nan), np.where(self.n > 1, variance, np.nan)
