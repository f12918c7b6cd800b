import math
from statistics import fmean, pstdev, stdev

import numpy as np
import pytest

from conf.algorithm_schema import RolloutCorrectionConfig
from trainer.metrics.mismatch import mismatch_metrics


@pytest.fixture(autouse=True, params=[1, 100], ids=["a bucket each", "one bucket"])
def bucket_size(request, monkeypatch):
    monkeypatch.setattr("trainer.algorithms.padding.BUCKET_SIZE", request.param)


def all_metrics(config):
    """The trainer finds the tokens of two responses (4, 1) and (1/4) times as likely as the engine does."""
    trainer, engine = np.log([[0.4, 0.5], [0.1, 0.7]]), np.log([[0.1, 0.5], [0.4, 1]])
    return mismatch_metrics(trainer, engine, np.array([[True, True], [True, False]]), config)


def diagnostics(config):
    return {name[13:]: value for name, value in all_metrics(config).items() if name.startswith("rollout_corr/")}


def test_differences_of_probabilities():
    metrics = all_metrics(RolloutCorrectionConfig())
    actual = [metrics[f"training/rollout_probs_diff_{name}"] for name in ("mean", "max", "std")]
    assert actual == pytest.approx([0.2, 0.3, stdev([0.3, 0, 0.3])])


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
