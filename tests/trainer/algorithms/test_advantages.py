import statistics

import pytest
import torch

from conf.algorithm_schema import ESTIMATORS, AlgorithmConfig
from tests.support import formulas
from tests.support.batches import padded, random_samples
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
@pytest.mark.parametrize(("seed", "n"), [(0, 3), (1, 5), (2, 1)])
def test_each_estimator_equals_the_plain_formula(name, seed, n):
    samples = random_samples(seed, n=n)
    baselines = torch.tensor([sample["baseline"] for sample in samples[::n]], dtype=torch.float64)
    inputs = AdvantageInput(
        padded(samples, "rewards"), padded(samples, "mask"), n, padded(samples, "values"), baselines
    )
    advantages, returns = estimate(inputs, AlgorithmConfig(adv_estimator=name, gamma=0.9, lam=0.7))
    formulas.fill_advantages(formulas.Settings(estimator=name, gamma=0.9, lam=0.7), samples)
    torch.testing.assert_close(advantages, padded(samples, "advantages"), rtol=0, atol=1e-10)
    torch.testing.assert_close(returns, padded(samples, "returns"), rtol=0, atol=1e-10)


def test_worked_examples():
    assert of_scores([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert of_scores([1, 0, 0, 0], norm_adv_by_std_in_grpo=False) == [0.75, -0.25, -0.25, -0.25]
    assert of_scores([1, 0, 0, 0], std_epsilon=0.25) == pytest.approx([1, -1 / 3, -1 / 3, -1 / 3])
    assert of_scores([1, 0, 0, 0], "rloo") == pytest.approx([1, -1 / 3, -1 / 3, -1 / 3])


def test_gae_carries_over_a_masked_token():
    # Errors: 0.5 x 0.8 - 0.2 = 0.2 on the first token, 1 - 0.8 = 0.2 on the last; the first adds 0.25 of the last.
    rewards, values = torch.tensor([[0, 9, 1.0]]).double(), torch.tensor([[0.2, 9, 0.8]], dtype=torch.float64)
    inputs = AdvantageInput(rewards, torch.tensor([[True, False, True]]), 1, values)
    _, returns = estimate(inputs, AlgorithmConfig(adv_estimator="gae", gamma=0.5, lam=0.5))
    assert returns[0].tolist() == pytest.approx([0.25 + 0.2, 0, 1])


@pytest.mark.parametrize("name", ["grpo", "rloo", "reinforce_plus_plus", "reinforce_plus_plus_baseline"])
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
