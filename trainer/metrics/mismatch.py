"""Measures the train-inference mismatch: the `rollout_corr/*` and `training/rollout_probs_diff_*` metrics."""

from collections import defaultdict
from collections.abc import Iterator

from torch import Tensor

from conf.algorithm_schema import RolloutCorrectionConfig
from conf.thresholds import rejection_rules, weight_band
from trainer.algorithms import correction
from trainer.algorithms.correction import unmasked
from trainer.algorithms.padding import Ragged, padded_buckets
from trainer.algorithms.running_stats import RunningStats

# A metric's name, the attribute of `RunningStats` that gives it, and one bucket's values.
Series = Iterator[tuple[str, str, Tensor]]


def mismatch_metrics(
    trainer: Ragged, engine: Ragged, masks: Ragged, config: RolloutCorrectionConfig
) -> dict[str, float]:
    """Compares the trainer's log-probs with the engine's. `masks` are the loss masks, from before rejection."""
    stats: dict[tuple[str, str], RunningStats] = defaultdict(RunningStats)
    differences = RunningStats()
    for trainer_log_probs, engine_log_probs, mask in padded_buckets(trainer, engine, masks):
        differences.add((trainer_log_probs.exp() - engine_log_probs.exp())[mask].abs())
        for name, statistic, values in _all_series(trainer_log_probs.double(), engine_log_probs.double(), mask, config):
            stats[name, statistic].add(values)
    metrics = {name: getattr(series, statistic) for (name, statistic), series in stats.items()}
    if config.rollout_is:
        mean, std = metrics["rollout_is_mean"], metrics["rollout_is_std"]
        metrics["rollout_is_eff_sample_size"] = mean**2 / max(mean**2 + std**2, 1e-300)
        if config.rollout_is_batch_normalize:
            metrics["rollout_is_batch_norm_factor"] = correction.weight_normalizer(trainer, engine, masks, config)
    return {f"rollout_corr/{name}": value for name, value in metrics.items()} | {
        "training/rollout_probs_diff_mean": differences.mean,
        "training/rollout_probs_diff_max": differences.max,
        "training/rollout_probs_diff_std": differences.sample_std,
    }


def _all_series(trainer: Tensor, engine: Tensor, mask: Tensor, config: RolloutCorrectionConfig) -> Series:
    """Yields the values of every metric for one bucket. The inputs are [responses, tokens]."""
    yield from _divergence(trainer, engine, mask)
    if config.rollout_is:
        yield from _weights(trainer - engine, mask, config)
    if config.rollout_rs:
        yield from _rejection(trainer - engine, mask, config)


def _divergence(trainer: Tensor, engine: Tensor, mask: Tensor) -> Series:
    log_ratio = trainer - engine
    per_token = log_ratio[mask]
    training, rollout = _response_means(-trainer, mask), _response_means(-engine, mask)
    difference = training - rollout
    yield "kl", "mean", -per_token
    yield "k3_kl", "mean", per_token.expm1() - per_token
    yield "training_log_ppl", "mean", training
    yield "training_ppl", "mean", training.exp()
    yield "rollout_log_ppl", "mean", rollout
    yield "rollout_ppl", "mean", rollout.exp()
    yield "log_ppl_diff", "mean", difference
    yield "log_ppl_abs_diff", "mean", difference.abs()
    yield "log_ppl_diff_max", "max", difference
    yield "log_ppl_diff_min", "min", difference
    yield "ppl_ratio", "mean", difference.exp()
    yield "chi2_token", "mean", correction.raw_weights(per_token, mask, "token").square() - 1
    yield "chi2_seq", "mean", unmasked(correction.raw_weights(log_ratio, mask, "sequence"), mask).square() - 1


def _weights(log_ratio: Tensor, mask: Tensor, config: RolloutCorrectionConfig) -> Series:
    band = weight_band(config)
    raw = correction.raw_weights(log_ratio, mask, config.rollout_is)
    bounded = correction.bounded_weights(log_ratio, mask, config)
    per_token, per_response = bounded.expand_as(mask)[mask], _response_means(bounded, mask)
    extremes = per_token if config.rollout_is == "token" else unmasked(raw, mask)
    yield "rollout_is_mean", "mean", per_token
    yield "rollout_is_std", "std", per_token
    yield "rollout_is_min", "min", extremes
    yield "rollout_is_max", "max", extremes
    yield from _fractions_outside("rollout_is_ratio", unmasked(raw, mask), band.low, band.high)
    for statistic in ("mean", "min", "max"):
        yield f"rollout_is_seq_{statistic}", statistic, per_response
    yield from _fractions_outside("rollout_is_seq", _response_means(raw, mask), band.low, band.high)
    yield "rollout_is_seq_std", "sample_std", per_response
    yield "rollout_is_seq_max_deviation", "max", (per_response - 1).abs()
    if band.two_sided:
        yield "rollout_is_oob_ratio", "mean", per_token == 0


def _rejection(log_ratio: Tensor, mask: Tensor, config: RolloutCorrectionConfig) -> Series:
    yield from _fractions_rejected("rollout_rs", correction.accepted_mask(log_ratio, mask, config), mask)
    for rule in rejection_rules(config):
        prefix, statistic = f"rollout_rs_{rule.mode}", correction.rejection_statistic(log_ratio, mask, rule.mode)
        values = unmasked(statistic, mask)
        yield f"{prefix}_mean", "mean", statistic.expand_as(mask)[mask]  # It is over tokens in every mode.
        yield f"{prefix}_min", "min", values
        yield f"{prefix}_max", "max", values
        yield from _fractions_outside(prefix, values, rule.low, rule.high)
        yield from _fractions_rejected(prefix, correction.within_threshold(statistic, rule), mask)


def _fractions_rejected(prefix: str, accepted: Tensor, mask: Tensor) -> Series:
    rejected = mask & ~accepted
    yield f"{prefix}_masked_fraction", "mean", rejected[mask]
    yield f"{prefix}_seq_masked_fraction", "mean", rejected.any(dim=1)[mask.any(dim=1)]


def _fractions_outside(prefix: str, values: Tensor, low: float, high: float) -> Series:
    yield f"{prefix}_fraction_high", "mean", values > high
    yield f"{prefix}_fraction_low", "mean", values < low


def _response_means(values: Tensor, mask: Tensor) -> Tensor:
    """Returns each response's mean over its unmasked tokens, leaving out responses that have none."""
    return ((values * mask).sum(dim=1) / mask.sum(dim=1))[mask.any(dim=1)]
