import math
import statistics

import pytest
import torch

from conf.algorithm_schema import ESTIMATORS, AlgorithmConfig
from tests.support import formulas
from tests.support.batches import REWARD_WEIGHTS, padded, random_samples
from trainer.algorithms.advantages import AdvantageInput, find_estimator
from trainer.algorithms.advantages import estimate as run_estimator


def estimate(inputs, config):
    advantages, returns = run_estimator(find_estimator(config.adv_estimator), inputs, config)
    return advantages, advantages if returns is None else returns


def of_scores(scores, name="grpo", **settings):
    rewards = torch.tensor(scores, dtype=torch.float64)[:, None]
    inputs = AdvantageInput(rewards, torch.ones_like(rewards, dtype=torch.bool), len(scores))
    return estimate(inputs, AlgorithmConfig(adv_estimator=name, **settings))[0][:, 0].tolist()


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize(("seed", "n", "over"), [(0, 3, "tokens"), (1, 5, "responses"), (2, 1, "tokens")])
def test_each_estimator_equals_the_plain_formula(name, seed, n, over):
    samples = random_samples(seed, n=n)
    baselines = torch.tensor([sample["baseline"] for sample in samples[::n]], dtype=torch.float64)
    scores = {
        key: torch.tensor([own["scores"].get(key, math.nan) for own in samples], dtype=torch.float64).view(-1, n)
        for key in REWARD_WEIGHTS
    }
    tensors = padded(samples, "rewards"), padded(samples, "mask"), n, padded(samples, "values"), baselines
    inputs, shared = AdvantageInput(*tensors, scores=scores, reward_weights=REWARD_WEIGHTS), {"gamma": 0.9, "lam": 0.7}
    advantages, returns = estimate(inputs, AlgorithmConfig(adv_estimator=name, whiten_over=over, **shared))
    settings = formulas.Settings(estimator=name, whiten_over=over, reward_weights=REWARD_WEIGHTS, **shared)
    formulas.fill_advantages(settings, samples)
    torch.testing.assert_close(advantages, padded(samples, "advantages"), rtol=0, atol=1e-10)
    torch.testing.assert_close(returns, padded(samples, "returns"), rtol=0, atol=1e-10)


def test_worked_examples():
    assert of_scores([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert of_scores([1, 0, 0, 0], norm_adv_by_std_in_grpo=False) == [0.75, -0.25, -0.25, -0.25]
    assert of_scores([1, 0, 0, 0], std_epsilon=0.25) == pytest.approx([1, -1 / 3, -1 / 3, -1 / 3])
    assert of_scores([1, 0, 0, 0], "rloo") == pytest.approx([1, -1 / 3, -1 / 3, -1 / 3])


def test_worked_examples_of_the_further_estimators():
    assert of_scores([1, 4, 3, 0], "grpo_passk", norm_adv_by_std_in_grpo=False) == [0, 1, 0, 0]
    assert of_scores([1, 0, 0, 0], "grpo_passk") == pytest.approx([2, 0, 0, 0], abs=1e-5)
    assert of_scores([1, 1, 0], "grpo_passk") == [0, 0, 0]
    assert of_scores([1, 0, 0, 0], "gpg") == [3, -1, -1, -1]
    assert of_scores([1, 0, 0, 0], "rloo", scale_rewards="group") == pytest.approx([2, *[-2 / 3] * 3], abs=1e-5)
    # The responses have 3 tokens and 1, so the baseline is 3/4.
    rewards, mask = torch.tensor([[0, 0, 1.0], [0, 0, 0]]).double(), torch.tensor([[1, 1, 1], [1, 0, 0]]).bool()
    assert estimate(AdvantageInput(rewards, mask, 2), AlgorithmConfig("opo"))[0].tolist() == [[0.25] * 3, [-0.75, 0, 0]]
    # Over both groups the deviation is 2, and within each it is 0 and the root of 8.
    rewards = torch.tensor([[1.0], [1], [1], [5]]).double()
    advantages, _ = estimate(AdvantageInput(rewards, rewards > 0, 2), AlgorithmConfig(scale_rewards="batch"))
    assert advantages[:, 0].tolist() == pytest.approx([0, 0, -1, 1], abs=1e-5)


def test_gdpo_gives_a_small_reward_as_much_say_as_a_large_one():
    # Normalized, they are (1, 0, -1) and (-1, 1, 0). With weights 1 and 2 the sum is (-1, 2, -1), of variance 3.
    scores = {"large": torch.tensor([[200.0, 100, 0]]), "small": torch.tensor([[0, 2.0, 1]]), "other": torch.rand(1, 3)}
    ones = torch.ones(3, 1).double()
    config = AlgorithmConfig("gdpo", gdpo_reward_keys=["large", "small"], gdpo_reward_weights=[1, 2])
    advantages, _ = estimate(AdvantageInput(ones, ones.bool(), 3, scores=scores), config)
    assert advantages[:, 0].tolist() == pytest.approx([value / math.sqrt(3) for value in (-1, 2, -1)], abs=1e-5)


def test_gae_carries_over_a_masked_token():
    # Errors: 0.5 x 0.8 - 0.2 = 0.2 on the first token, 1 - 0.8 = 0.2 on the last; the first adds 0.25 of the last.
    rewards, values = torch.tensor([[0, 9, 1.0]]).double(), torch.tensor([[0.2, 9, 0.8]], dtype=torch.float64)
    inputs = AdvantageInput(rewards, torch.tensor([[True, False, True]]), 1, values)
    _, returns = estimate(inputs, AlgorithmConfig(adv_estimator="gae", gamma=0.5, lam=0.5))
    assert returns[0].tolist() == pytest.approx([0.25 + 0.2, 0, 1])


@pytest.mark.parametrize("name", [name for name in ESTIMATORS if name not in ("gae", "remax", "gdpo")])
@pytest.mark.parametrize("score", [0.9, 0.1, 1 / 3, 1e9 + 0.1])
def test_a_tie_gives_exactly_zero(name, score):
    assert of_scores([score] * 7, name) == [0.0] * 7


def test_a_near_tie_and_a_group_of_one():
    scores = [0.35] * 7 + [0.95]
    expected = [(score - statistics.mean(scores)) / (statistics.stdev(scores) + 1e-6) for score in scores]
    assert of_scores(scores) == pytest.approx(expected, abs=1e-12)
    assert of_scores([0.5]) == pytest.approx([0.5 / (1 + 1e-6)], abs=1e-12)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_batch_with_every_token_rejected_is_zero(name):
    ones = torch.ones(2, 3, dtype=torch.float64)
    inputs = AdvantageInput(ones, ~ones.bool(), 2, ones, torch.ones(1))
    assert estimate(inputs, AlgorithmConfig(adv_estimator=name))[0].tolist() == [[0, 0, 0]] * 2
