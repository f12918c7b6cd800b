"""The driver estimates advantages a few groups at a time. That must equal the formula on the whole batch."""

import numpy as np
import pytest

from conf.algorithm_schema import ESTIMATORS, AlgorithmConfig
from tests.support import formulas
from tests.support.batches import random_samples
from trainer.experience import Reward, Rollout, Sample, samples_of
from trainer.step.advantages import compute_advantages
from workers.batch import Response

N = 3


def as_rollouts(samples):
    def as_sample(plain):
        length = len(plain["mask"])
        sample = Sample(Response.sampled([0] * length, [0.0] * length, ()))
        sample.reward, sample.accepted_mask = Reward(plain["rewards"][-1]), np.array(plain["mask"])
        sample.kl_penalty, sample.values = -np.array([*plain["rewards"][:-1], 0.0]), np.array(plain["values"])
        return sample

    groups = [samples[start : start + N] for start in range(0, len(samples), N)]
    return [Rollout(None, None, list(map(as_sample, group)), group[0]["baseline"]) for group in groups]


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("bucket_size", [1, 40, 10**6])
def test_each_estimator_equals_the_plain_formula_under_any_buckets(name, bucket_size, monkeypatch):
    monkeypatch.setattr("trainer.algorithms.padding.BUCKET_SIZE", bucket_size)
    expected = random_samples(seed=0, groups=7, n=N)
    rollouts = as_rollouts(expected)
    compute_advantages(rollouts, AlgorithmConfig(adv_estimator=name, gamma=0.9, lam=0.7), has_values=name == "gae")
    formulas.fill_advantages(formulas.Settings(estimator=name, gamma=0.9, lam=0.7), expected)
    for sample, plain in zip(samples_of(rollouts), expected, strict=True):
        assert sample.advantages.dtype == sample.returns.dtype == np.float32
        np.testing.assert_allclose(sample.advantages, plain["advantages"], rtol=1e-6, atol=1e-9)
        np.testing.assert_allclose(sample.returns, plain["returns"], rtol=1e-6, atol=1e-9)


def test_a_users_estimator_gets_the_whole_batch_padded(tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.algorithms.padding.BUCKET_SIZE", 1)
    (tmp_path / "mine.py").write_text(
        "def centred(inputs, config):\n"
        "    assert inputs.rewards.shape == inputs.mask.shape == (21, 6) and inputs.baselines is None\n"
        "    return inputs.spread(inputs.totals - inputs.totals.mean())\n"
    )
    plain = [sample | {"baseline": None} for sample in random_samples(seed=0, groups=7, n=N)]
    rollouts, totals = as_rollouts(plain), np.array([sum(sample["rewards"]) for sample in plain])
    compute_advantages(rollouts, AlgorithmConfig(adv_estimator=f"{tmp_path}/mine.py:centred"), has_values=False)
    for sample, centred in zip(samples_of(rollouts), totals - totals.mean(), strict=True):
        np.testing.assert_allclose(sample.advantages, centred * sample.accepted_mask, rtol=1e-6)


def test_a_field_that_no_stage_has_filled_is_an_error_and_not_zeros():
    with pytest.raises(AttributeError, match="old_log_probs"):
        _ = Sample(Response.sampled([0], [0.0], ())).old_log_probs
