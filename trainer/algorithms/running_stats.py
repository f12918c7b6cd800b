"""The mean, deviation and range of values that arrive in parts."""

import math

import numpy as np
from torch import Tensor


class RunningStats:
    """Accumulates statistics in float64, without keeping the values. A NaN among them makes all statistics NaN."""

    def __init__(self) -> None:
        self.count = 0
        self.min, self.max = math.inf, -math.inf
        self._sum = self._squared_deviations = 0.0

    def add(self, values: Tensor) -> None:
        if not (count := values.numel()):
            return
        values = values.double().flatten()
        total = values.sum().item()
        deviations = values - total / count
        self._squared_deviations += deviations.dot(deviations).item()
        if self.count:  # Chan's formula for joining two parts. A plain sum of squares would lose a small variance.
            shift = total / count - self.mean
            self._squared_deviations += shift * shift * count * self.count / (count + self.count)
        self.count, self._sum = self.count + count, self._sum + total
        low, high = values.aminmax()
        self.min, self.max = float(np.minimum(self.min, low.item())), float(np.maximum(self.max, high.item()))

    @property
    def mean(self) -> float:
        return self._sum / self.count if self.count else math.nan

    @property
    def std(self) -> float:
        """The standard deviation of the values as a population."""
        return math.sqrt(self._squared_deviations / max(self.count, 1))

    @property
    def sample_std(self) -> float:
        """The standard deviation with Bessel's correction, and 0 for a single value."""
        return math.sqrt(self._squared_deviations / max(self.count - 1, 1))
