import math
from statistics import fmean, pstdev, stdev

import pytest
import torch

from conf.algorithm_schema import RolloutCorrectionConfig
from conf.thresholds import REJECTION_MODES
from tests.support import formulas
from tests.support.batches import padded, random_samples
from trainer.algorithms.correction import importance_weights, kept_tokens
from trainer.algorithms.diagnostics import diagnose

SAMPLES = random_samples(seed=7, groups=10)
MASK = padded(SAMPLES, "real")
GAPS = padded(SAMPLES, "gaps").masked_fill(~MASK, 5)  # Padding must not count.


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize(("threshold", "bounds"), [(1.3, (None, 1.3)), ("0.7_1.3", (0.7, 1.3)), ("90_99", (90, 99))])
@pytest.mark.parametrize("normalise", [False, True])
def test_weights_equal_the_plain_formula(level, threshold, bounds, normalise):
    settings = formulas.Settings(weight_level=level, weight_bounds=bounds, normalise=normalise)
    scale = formulas.normaliser(settings, [sample["gaps"] for sample in SAMPLES])
    expected = padded(
        [{"weights": formulas.bounded_weights(settings, sample["gaps"])} for sample in SAMPLES], "weights"
    )
    actual = importance_weights(GAPS, MASK, RolloutCorrectionConfig(level, threshold, normalise))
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
        kept_tokens(GAPS, MASK, RolloutCorrectionConfig(rollout_rs=modes, rollout_rs_threshold=threshold)), expected
    )


def test_k1_bounds_the_reciprocal_of_the_weight():
    config = RolloutCorrectionConfig(rollout_rs="token_k1", rollout_rs_threshold="0.6_1.6")
    assert kept_tokens(torch.tensor([[0.61, 1.65]]).log(), torch.ones(1, 2).bool(), config).tolist() == [[False, True]]


def diagnostics(config):
    """Of two responses, whose tokens the trainer finds (4, 1) and (1/4) times as likely as the engine does."""
    trainer, engine = (
        torch.tensor([[0.4, 0.5], [0.1, 1]], dtype=torch.float64),
        torch.tensor([[0.1, 0.5], [0.4, 1]], dtype=torch.float64),
    )
    return diagnose(trainer.log(), engine.log(), torch.tensor([[True, True], [True, False]]), config)


def test_diagnostics_without_correction():
    training, rollout = [-math.log(0.2) / 2, -math.log(0.1)], [-math.log(0.05) / 2, -math.log(0.4)]
    assert diagnostics(RolloutCorrectionConfig()) == pytest.approx(
        {
            "kl": 0,
            "k3_kl": (4 + 1 + 0.25) / 3 - 1,
            "training_log_ppl": fmean(training),
            "training_ppl": (math.sqrt(5) + 10) / 2,
            "rollout_log_ppl": fmean(rollout),
            "rollout_ppl": (math.sqrt(20) + 2.5) / 2,
            "log_ppl_diff": math.log(2) / 2,
            "log_ppl_abs_diff": math.log(8) / 2,
            "log_ppl_diff_max": math.log(4),
            "log_ppl_diff_min": math.log(0.5),
            "ppl_ratio": (0.5 + 4) / 2,
            "chi2_token": (16 + 1 + 1 / 16) / 3 - 1,
            "chi2_seq": (16 + 1 / 16) / 2 - 1,
        }
    )


@pytest.mark.parametrize(
    ("config", "weights", "expected"),
    [
        (
            ("token", 2),
            [2, 1, 0.25],
            {"min": 0.25, "max": 2, "ratio_fraction_high": 1 / 3, "ratio_fraction_low": 1 / 3},
        ),
        (
            ("sequence", 2, True),
            [2, 2, 0.25],
            {"min": 0.25, "max": 4, "ratio_fraction_high": 0.5, "ratio_fraction_low": 0.5, "batch_norm_factor": 1.125},
        ),
        (
            ("token", "0.5_2"),
            [0, 1, 0],
            {"min": 0, "max": 1, "ratio_fraction_high": 1 / 3, "ratio_fraction_low": 1 / 3, "oob_ratio": 2 / 3},
        ),
    ],
)
def test_diagnostics_of_weights(config, weights, expected):
    by_response = [fmean(weights[:2]), weights[2]]
    expected = expected | {
        "mean": fmean(weights),
        "std": pstdev(weights),
        "eff_sample_size": fmean(weights) ** 2 / fmean(weight**2 for weight in weights),
        "seq_mean": fmean(by_response),
        "seq_std": stdev(by_response),
        "seq_min": min(by_response),
        "seq_max": max(by_response),
        "seq_max_deviation": max(abs(weight - 1) for weight in by_response),
        "seq_fraction_high": 0.5,
        "seq_fraction_low": 0.5,
    }
    actual = diagnostics(RolloutCorrectionConfig(*config))
    assert {name[11:]: value for name, value in actual.items() if name.startswith("rollout_is_")} == pytest.approx(
        expected
    )


def test_diagnostics_of_rejection():
    actual = diagnostics(RolloutCorrectionConfig(rollout_rs="token_k1,seq_sum_k1", rollout_rs_threshold="0.5_5,0.1_2"))
    four, expected = math.log(4), {"masked_fraction": 2 / 3, "seq_masked_fraction": 1}
    names = ("mean", "min", "max", "fraction_high", "fraction_low", "masked_fraction", "seq_masked_fraction")
    for mode, values in (
        ("token_k1", (0, -four, four, 0, 1 / 3, 1 / 3, 0.5)),
        ("seq_sum_k1", (-four / 3, -four, four, 0.5, 0, 1 / 3, 0.5)),
    ):
        expected |= {f"{mode}_{name}": value for name, value in zip(names, values, strict=True)}
    assert {name[11:]: value for name, value in actual.items() if name.startswith("rollout_rs_")} == pytest.approx(
        expected
    )
