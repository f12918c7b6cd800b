"""The driver estimates advantages a few groups at a time. That must equal the formula on the whole batch."""

from types import SimpleNamespace

import numpy as np
import pytest

from conf.algorithm_schema import ESTIMATORS, AlgorithmConfig
from tests.support import formulas
from tests.support.batches import REWARD_WEIGHTS, random_samples
from trainer.experience import Reward, Rollout, Sample, samples_of
from trainer.step.advantages import compute_advantages
from workers.batch import Response

N = 3


def as_rollouts(samples):
    def as_sample(plain):
        length = len(plain["mask"])
        sample = Sample(Response.sampled([0] * length, [0.0] * length, ()))
        sample.reward, sample.accepted_mask = Reward(plain["rewards"][-1], plain["scores"]), np.array(plain["mask"])
        sample.kl_penalty, sample.values = -np.array([*plain["rewards"][:-1], 0.0]), np.array(plain["values"])
        return sample

    groups = [samples[start : start + N] for start in range(0, len(samples), N)]
    rows = [SimpleNamespace(columns={"level": group[0]["group"]}) for group in groups]
    return [
        Rollout(row, None, list(map(as_sample, group)), group[0]["baseline"])
        for row, group in zip(rows, groups, strict=True)
    ]


# The keys of `algorithm`, and the same for the plain formulas.
CASES = [
    *((name, {}, {}) for name in ESTIMATORS),
    ("grpo", {"scale_rewards": "batch"}, {"scale": "batch"}),
    ("rloo", {"scale_rewards": "batch"}, {"scale": "batch"}),
    ("rloo", {"scale_rewards": "group"}, {"scale": "group"}),
    ("grpo_passk", {"norm_adv_by_std_in_grpo": False}, {"divide_by_deviation": False}),
    *((name, {"normalize_advantages": True}, {"whiten": True}) for name in ("grpo", "remax", "gae")),
    *((name, {"whiten_over": "responses"}, {"whiten_over": "responses"}) for name in ("gdpo", "gae")),
    ("gdpo", {"gdpo_reward_keys": ["second"]}, {"reward_weights": {"second": 1}}),
]
each_case = pytest.mark.parametrize(("name", "keys", "settings"), CASES, ids=str)


def estimate_both(rollouts, plain, name, keys, settings):
    config = AlgorithmConfig(adv_estimator=name, gamma=0.9, lam=0.7, **keys)
    compute_advantages(rollouts, config, name == "gae", REWARD_WEIGHTS)
    settings = {"reward_weights": REWARD_WEIGHTS, **settings}
    formulas.fill_advantages(formulas.Settings(estimator=name, gamma=0.9, lam=0.7, **settings), plain)


@each_case
@pytest.mark.parametrize("bucket_size", [1, 40, 10**6])
def test_each_estimator_equals_the_plain_formula_under_any_buckets(name, keys, settings, bucket_size, monkeypatch):
    monkeypatch.setattr("trainer.algorithms.padding.BUCKET_SIZE", bucket_size)
    expected = random_samples(seed=0, groups=7, n=N)
    rollouts = as_rollouts(expected)
    estimate_both(rollouts, expected, name, keys, settings)
    for sample, plain in zip(samples_of(rollouts), expected, strict=True):
        assert sample.advantages.dtype == sample.returns.dtype == np.float32
        np.testing.assert_allclose(sample.advantages, plain["advantages"], rtol=1e-6, atol=1e-9)
        np.testing.assert_allclose(sample.returns, plain["returns"], rtol=1e-6, atol=1e-9)


def test_gpg_counts_the_rewarded_responses_of_the_whole_step(monkeypatch):
    """One response in four has a reward, although each bucket has only one group."""
    monkeypatch.setattr("trainer.algorithms.padding.BUCKET_SIZE", 1)
    samples = [Sample(Response.sampled([0], [0.0], ())) for _ in range(4)]
    for sample, score in zip(samples, (1.0, 0.0, 0.0, 0.0), strict=True):
        sample.reward = Reward(score)
    rollouts = [Rollout(None, None, samples[:2]), Rollout(None, None, samples[2:])]
    compute_advantages(rollouts, AlgorithmConfig(adv_estimator="gpg"), has_values=False)
    assert [sample.advantages.item() for sample in samples] == [2, -2, 0, 0]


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


# The groups lose none, their first, their last, two of their three, all and none of their responses.
LEFT_OUT = {3, 8, 9, 11, 12, 13, 14}


def with_some_left_out(plain):
    """Returns the product's rollouts, and the plain samples that remain."""
    rollouts = as_rollouts(plain)
    for index in LEFT_OUT:
        samples_of(rollouts)[index].reward = Reward(1000.0, left_out=True)
    return rollouts, [sample | {"generated": N} for index, sample in enumerate(plain) if index not in LEFT_OUT]


@each_case
@pytest.mark.parametrize("bucket_size", [1, 10**6])
def test_each_estimator_equals_the_formula_on_the_batch_without_its_left_out_responses(
    name, keys, settings, bucket_size, monkeypatch
):
    monkeypatch.setattr("trainer.algorithms.padding.BUCKET_SIZE", bucket_size)
    rollouts, expected = with_some_left_out(random_samples(seed=0, groups=6, n=N))
    estimate_both(rollouts, expected, name, keys, settings)
    for sample, plain in zip(samples_of(map(Rollout.without_left_out, rollouts)), expected, strict=True):
        np.testing.assert_allclose(sample.advantages, plain["advantages"], rtol=1e-6, atol=1e-9)
        np.testing.assert_allclose(sample.returns, plain["returns"], rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("name", ["grpo", "rloo", "grpo_passk", "opo", "gpg", "gdpo"])
@pytest.mark.parametrize("scores", [[0.9, None], [None, 0.1, 0.1, 0.1], [1 / 3, None, None, 1 / 3], [1, 1, None]])
def test_equal_scores_beside_left_out_responses_give_exactly_zero(name, scores):
    samples = [Sample(Response.sampled([0, 0], [0.0, 0.0], ())) for _ in scores]
    for sample, score in zip(samples, scores, strict=True):
        sample.reward = Reward(score or 0.0, {"first": score or 0.0}, left_out=score is None)
    compute_advantages([Rollout(None, None, samples)], AlgorithmConfig(adv_estimator=name), False, REWARD_WEIGHTS)
    assert [sample.advantages.tolist() for sample in samples] == [[0, 0]] * len(scores)


def test_a_users_estimator_sees_a_left_out_response_masked_and_at_its_groups_mean(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def centred(inputs, config):\n"
        "    assert inputs.totals.shape == (5, inputs.group_size) and inputs.counts[:, 0].tolist() == [3, 2, 2, 1, 3]\n"
        "    assert not inputs.mask[inputs.left_out.flatten()].any()\n"
        "    return inputs.spread(inputs.totals - inputs.totals.mean(dim=1, keepdim=True))\n"
    )
    rollouts, expected = with_some_left_out(random_samples(seed=0, groups=6, n=N))
    compute_advantages(rollouts, AlgorithmConfig(adv_estimator=f"{tmp_path}/mine.py:centred"), has_values=False)
    formulas.fill_advantages(formulas.Settings(divide_by_deviation=False), expected)
    for sample, plain in zip(samples_of(map(Rollout.without_left_out, rollouts)), expected, strict=True):
        np.testing.assert_allclose(sample.advantages, plain["advantages"], rtol=1e-6, atol=1e-9)


def test_a_users_estimator_gets_scores_columns_and_its_own_settings(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def by_level(inputs, config, offset):\n"
        "    assert inputs.scores['unused'].isnan().all() and inputs.scores['score'][1, 0].isnan()\n"
        "    levels = inputs.totals.new_tensor([[row['level']] for row in inputs.columns])\n"
        "    return inputs.spread(inputs.scores['second'].nan_to_num(offset) * levels)\n"
    )
    rollouts, expected = with_some_left_out(random_samples(seed=0, groups=6, n=N))
    config = AlgorithmConfig(f"{tmp_path}/mine.py:by_level", {"offset": 7.0})
    compute_advantages(rollouts, config, False, {"unused": 1.0})
    for sample, plain in zip(samples_of(map(Rollout.without_left_out, rollouts)), expected, strict=True):
        value = plain["scores"].get("second", 7) * plain["group"]
        np.testing.assert_allclose(sample.advantages, value * sample.accepted_mask, rtol=1e-6)


def test_a_field_that_no_stage_has_filled_is_an_error_and_not_zeros():
    with pytest.raises(AttributeError, match="old_log_probs"):
        _ = Sample(Response.sampled([0], [0.0], ())).old_log_probs
