"""Tests whether the gap between two sets of scores on the same rows is more than noise."""

import math
from dataclasses import dataclass

import numpy as np

LEVEL = 0.05
_DRAWS, _DRAWS_AT_ONCE = 20_000, 250
_MAX_ENUMERATED = 14
_TOLERANCE = 1e-9  # Means of the same scores can differ by rounding.


@dataclass(frozen=True)
class ScoreGap:
    """The difference between two mean scores, with its standard error and p-value."""

    size: float
    standard_error: float  # NaN for a single row.
    p: float
    higher: int  # The number of rows on which the second side scored higher.
    lower: int


def measure_gap(first: np.ndarray, second: np.ndarray) -> ScoreGap:
    """Returns the second mean score minus the first, with its significance. Both arrays are [seeds, rows].

    The p-value comes from a sign-flip test over rows. With several seeds it is the larger of that and the p-value of a
    t-test that also counts the variance between seeds.
    """
    by_row = second.mean(axis=0) - first.mean(axis=0)
    by_row[abs(by_row) < _TOLERANCE] = 0
    size, rows, p = float(by_row.mean()), len(by_row), sign_flip_p(by_row)
    # The gap's variance is a sum of independent parts, each listed with its degrees of freedom.
    parts = [(by_row.var(ddof=1) / rows, rows - 1)] if rows > 1 else [(math.nan, 1)]
    parts += _between_seeds(first.mean(axis=1), second.mean(axis=1))
    variance = float(sum(part for part, _ in parts))
    if len(parts) > 1 and variance > _TOLERANCE**2:
        freedom = variance**2 / sum(part**2 / part_freedom for part, part_freedom in parts)  # Welch-Satterthwaite.
        p = max(p, student_p(size / math.sqrt(variance), freedom))
    return ScoreGap(size, math.sqrt(variance), p, int((by_row > 0).sum()), int((by_row < 0).sum()))


def sign_flip_p(by_row: np.ndarray) -> float:
    """Returns the two-sided p-value of a paired permutation test on the rows' score differences, [rows].

    This is the probability of a sum at least as far from 0 if each difference had a random sign.
    """
    sizes = abs(by_row[by_row != 0])
    count, observed = len(sizes), abs(by_row.sum()) - _TOLERANCE
    if not count:
        return 1.0
    if np.ptp(sizes) < _TOLERANCE:  # With equal sizes, as for scores of 0 and 1, this is McNemar's exact test.
        ways, tail = 1, 0
        for taken in range(min(int((by_row > 0).sum()), int((by_row < 0).sum())) + 1):
            tail, ways = tail + ways, ways * (count - taken) // (taken + 1)
        return min(2 * tail / 2**count, 1.0)

    def count_as_extreme(tosses: np.ndarray) -> int:
        return int((abs(2 * (tosses @ sizes) - sizes.sum()) >= observed).sum())

    if count <= _MAX_ENUMERATED:
        return count_as_extreme(np.arange(2**count)[:, None] >> np.arange(count) & 1) / 2**count
    rng = np.random.default_rng(0)
    batches = (rng.integers(2, size=(_DRAWS_AT_ONCE, count), dtype=bool) for _ in range(_DRAWS // _DRAWS_AT_ONCE))
    return (sum(map(count_as_extreme, batches)) + 1) / (_DRAWS + 1)


def student_p(t: float, freedom: float) -> float:
    """Returns the two-sided p-value of Student's t distribution, by numerical integration.

    Substituting t = sqrt(freedom) * tan(angle) turns the density into a power of the cosine on a finite range.
    """
    start, slices = math.atan(abs(t) / math.sqrt(freedom)), 10_000
    width = (math.pi / 2 - start) / slices
    area = (np.cos(start + width * (np.arange(slices) + 0.5)) ** (freedom - 1)).sum() * width
    whole = math.sqrt(math.pi) / 2 * math.exp(math.lgamma(freedom / 2) - math.lgamma((freedom + 1) / 2))
    return min(float(area / whole), 1.0)


def holm(p_values: list[float]) -> list[float]:
    """Applies Holm's correction, which keeps the chance of any false finding among the tests at the chosen level."""
    adjusted, floor = list(p_values), 0.0
    for rank, index in enumerate(np.argsort(p_values)):
        adjusted[index] = floor = min(max(floor, p_values[index] * (len(p_values) - rank)), 1.0)
    return adjusted


def _between_seeds(*sides: np.ndarray) -> list[tuple[float, int]]:
    """Returns (variance of the mean, degrees of freedom) for each compared side that has several seeds.

    Each argument holds one side's mean score per seed. A side with a single run is assumed to vary as much as the
    other side's seeds, and its variance is added to that side's.
    """
    bands = [means for means in sides if len(means) > 1]
    lone_runs = len(sides) - len(bands)
    return [(means.var(ddof=1) * (1 / len(means) + lone_runs), len(means) - 1) for means in bands]
