import numpy as np
import pytest
import torch

from conf.algorithm_schema import RolloutCorrectionConfig
from conf.thresholds import REJECTION_MODES
from tests.support import formulas
from tests.support.batches import padded, ragged, random_samples
from trainer.algorithms.correction import accepted_mask, importance_weights
from trainer.algorithms.padding import pad

SAMPLES = random_samples(seed=7, groups=10)
MASK = padded(SAMPLES, "real")
GAPS = padded(SAMPLES, "gaps").masked_fill(~MASK, 5)  # Padding must not count.


@pytest.mark.parametrize("level", ["token", "sequence", "geometric"])
@pytest.mark.parametrize(
    ("threshold", "bounds"), [(1.3, (None, 1.3)), ("0.7_1.3", (0.7, 1.3)), ("90_99", (90, 99)), ("0_1.3", (0, 1.3))]
)
@pytest.mark.parametrize("normalise", [False, True])
def test_weights_equal_the_plain_formula(level, threshold, bounds, normalise):
    settings = formulas.Settings(weight_level=level, weight_bounds=bounds, normalise=normalise)
    scale = formulas.normaliser(settings, [sample["gaps"] for sample in SAMPLES])
    expected = padded(
        [{"weights": formulas.bounded_weights(settings, sample["gaps"])} for sample in SAMPLES], "weights"
    )
    trainer, masks = ragged(SAMPLES, "gaps"), ragged(SAMPLES, "real")
    engine = [0 * log_probs for log_probs in trainer]
    actual = pad(importance_weights(trainer, engine, masks, RolloutCorrectionConfig(level, threshold, normalise)))
    torch.testing.assert_close(actual, expected / scale, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("modes", "threshold", "rules"),
    [
        *((mode, "0.8_1.1", [(mode, 0.8, 1.1)]) for mode in REJECTION_MODES if mode.endswith("k1")),
        *((mode, 0.1, [(mode, None, 0.1)]) for mode in REJECTION_MODES if not mode.endswith("k1")),
        ("token_k1", 1.25, [("token_k1", 0.8, 1.25)]),
        ("token_k2, seq_mean_k3", 0.1, [("token_k2", None, 0.1), ("seq_mean_k3", None, 0.1)]),
        ("token_k1,seq_max_k2", "0.8_1.1,0.2", [("token_k1", 0.8, 1.1), ("seq_max_k2", None, 0.2)]),
    ],
)
def test_rejection_equals_the_plain_formula(modes, threshold, rules):
    settings = formulas.Settings(rejection=rules)
    expected = padded([{"mask": formulas.survivors(settings, sample["gaps"])} for sample in SAMPLES], "mask")
    assert 0 < expected.sum() < MASK.sum()
    assert torch.equal(
        accepted_mask(GAPS, MASK, RolloutCorrectionConfig(rollout_rs=modes, rollout_rs_threshold=threshold)), expected
    )


def test_k1_bounds_the_reciprocal_of_the_weight():
    config = RolloutCorrectionConfig(rollout_rs="token_k1", rollout_rs_threshold="0.6_1.6")
    assert accepted_mask(torch.tensor([[0.61, 1.65]]).log(), torch.ones(1, 2).bool(), config).tolist() == [
        [False, True]
    ]


def test_a_geometric_weight_that_is_masked_above_its_threshold():
    ratios, masks = [np.array([4.0, 1.0]), np.array([9.0, 1.0]), np.array([0.01])], [np.ones(2, bool)] * 2
    config = RolloutCorrectionConfig("geometric", "0_2.5")
    weights = importance_weights(list(map(np.log, ratios)), [0 * own for own in ratios], [*masks, masks[0][:1]], config)
    assert np.concatenate(weights).tolist() == pytest.approx([2, 2, 0, 0, 0.01])
