import math
import random
from statistics import fmean, pstdev, stdev

import numpy as np
import pytest
import torch

from trainer.algorithms.padding import BUCKET_SIZE, length_buckets, map_padded
from trainer.algorithms.running_stats import RunningStats


@pytest.mark.parametrize(
    "lengths",
    [[400] * 500 + [16000] + [400] * 523, [int(random.Random(n).lognormvariate(6, 1.5)) + 1 for n in range(1024)]],
    ids=["one long", "log-normal"],
)
def test_buckets_hold_every_response_once_and_at_most_double_the_tokens(lengths):
    buckets = list(length_buckets(lengths))
    assert sorted(index for bucket in buckets for index in bucket) == list(range(len(lengths)))
    for bucket in buckets:
        sizes = [lengths[index] for index in bucket]
        assert max(sizes) * len(sizes) <= min(2 * sum(sizes), max(BUCKET_SIZE, sizes[0]))
    assert len(buckets) < 30


def test_a_formula_is_applied_to_each_response_in_order():
    arrays = [np.arange(length, dtype=np.float32) + 1 for length in (3, 40, 1, 30, 2)]
    results = map_padded(lambda values: values / values.sum(dim=1, keepdim=True), arrays)
    for result, array in zip(results, arrays, strict=True):
        np.testing.assert_allclose(result, array / array.sum(), rtol=1e-6)


def stats_of(*parts):
    stats = RunningStats()
    for part in parts:
        stats.add(torch.tensor(part, dtype=torch.float64))
    return stats


def test_running_stats_keep_a_small_variance_around_a_large_mean():
    values = [1e6 + step * 1e-3 for step in (5, 1, 2, 9, 3, 3)]
    stats = stats_of(values[:1], [], values[1:4], values[4:])
    assert (stats.mean, stats.min, stats.max) == pytest.approx((fmean(values), min(values), max(values)), rel=1e-15)
    assert (stats.std, stats.sample_std) == pytest.approx((pstdev(values), stdev(values)), rel=1e-6)


def test_a_nan_in_any_part_shows_in_every_statistic():
    stats = stats_of([1.0], [math.nan], [2.0])
    assert all(map(math.isnan, (stats.mean, stats.min, stats.max, stats.std)))
