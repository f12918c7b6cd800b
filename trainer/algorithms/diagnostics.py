"""The `rollout_corr/*` metrics. Inputs are [responses, tokens]; `mask` is from before rejection."""

from torch import Tensor

from conf.algorithm_schema import RolloutCorrectionConfig
from conf.thresholds import rejection_rules, weight_band
from trainer.algorithms import correction
from trainer.algorithms.correction import valid


def diagnose(trainer: Tensor, engine: Tensor, mask: Tensor, config: RolloutCorrectionConfig) -> dict[str, float]:
    trainer, engine = trainer.double(), engine.double()
    metrics = _distance(trainer, engine, mask)
    if config.rollout_is:
        metrics |= _prefixed("rollout_is", _weights(trainer - engine, mask, config))
    if config.rollout_rs:
        metrics |= _prefixed("rollout_rs", _rejection(trainer - engine, mask, config))
    return {name: float(value) for name, value in metrics.items()}


def probability_gaps(trainer: Tensor, engine: Tensor, mask: Tensor) -> dict[str, float]:
    gaps = (trainer.exp() - engine.exp())[mask].abs()
    metrics = {"mean": gaps.mean(), "max": gaps.max(), "std": _sample_deviation(gaps)}
    return {f"rollout_probs_diff_{name}": float(value) for name, value in metrics.items()}


def _distance(trainer: Tensor, engine: Tensor, mask: Tensor) -> dict[str, Tensor]:
    gaps = trainer - engine
    training, rollout = _response_means(-trainer, mask), _response_means(-engine, mask)
    difference = training - rollout
    return {
        "kl": -gaps[mask].mean(),
        "k3_kl": (gaps.expm1() - gaps)[mask].mean(),
        "training_log_ppl": training.mean(),
        "training_ppl": training.exp().mean(),
        "rollout_log_ppl": rollout.mean(),
        "rollout_ppl": rollout.exp().mean(),
        "log_ppl_diff": difference.mean(),
        "log_ppl_abs_diff": difference.abs().mean(),
        "log_ppl_diff_max": difference.max(),
        "log_ppl_diff_min": difference.min(),
        "ppl_ratio": difference.exp().mean(),
        "chi2_token": valid(correction.raw_weights(gaps, mask, "token"), mask).square().mean() - 1,
        "chi2_seq": valid(correction.raw_weights(gaps, mask, "sequence"), mask).square().mean() - 1,
    }


def _weights(gaps: Tensor, mask: Tensor, config: RolloutCorrectionConfig) -> dict[str, Tensor]:
    band = weight_band(config)
    raw, bounded = correction.raw_weights(gaps, mask, config.rollout_is), correction.bounded_weights(gaps, mask, config)
    per_token = bounded.expand_as(mask)[mask]
    extremes = valid(raw if config.rollout_is == "sequence" else bounded, mask)
    per_response = _response_means(bounded, mask)
    metrics = {
        "mean": per_token.mean(),
        "std": per_token.std(correction=0),
        "min": extremes.min(),
        "max": extremes.max(),
        "eff_sample_size": per_token.mean().square() / per_token.square().mean().clamp(min=1e-300),
        **_prefixed("ratio", _outside(valid(raw, mask), band.low, band.high)),
        **_prefixed("seq", {**_range(per_response), **_outside(_response_means(raw, mask), band.low, band.high)}),
        "seq_std": _sample_deviation(per_response),
        "seq_max_deviation": (per_response - 1).abs().max(),
    }
    if band.two_sided:
        metrics["oob_ratio"] = (per_token == 0).double().mean()
    if config.rollout_is_batch_normalize:
        metrics["batch_norm_factor"] = gaps.new_tensor(correction.normaliser(bounded, mask, config))
    return metrics


def _rejection(gaps: Tensor, mask: Tensor, config: RolloutCorrectionConfig) -> dict[str, Tensor]:
    metrics = _removed(correction.kept_tokens(gaps, mask, config), mask)
    for rule in rejection_rules(config):
        statistic = correction.rejection_statistic(gaps, mask, rule.mode)
        of_rule = {
            **_range(valid(statistic, mask)),
            "mean": statistic.expand_as(mask)[mask].mean(),  # Over tokens, whatever the mode.
            **_outside(valid(statistic, mask), rule.low, rule.high),
            **_removed(correction.passes(statistic, rule), mask),
        }
        metrics |= _prefixed(rule.mode, of_rule)
    return metrics


def _removed(kept: Tensor, mask: Tensor) -> dict[str, Tensor]:
    removed = mask & ~kept
    return {
        "masked_fraction": removed[mask].double().mean(),
        "seq_masked_fraction": removed.any(dim=1)[mask.any(dim=1)].double().mean(),
    }


def _response_means(values: Tensor, mask: Tensor) -> Tensor:
    return ((values * mask).sum(dim=1) / mask.sum(dim=1))[mask.any(dim=1)]


def _range(values: Tensor) -> dict[str, Tensor]:
    return {"mean": values.mean(), "min": values.min(), "max": values.max()}


def _outside(values: Tensor, low: float, high: float) -> dict[str, Tensor]:
    return {"fraction_high": (values > high).double().mean(), "fraction_low": (values < low).double().mean()}


def _sample_deviation(values: Tensor) -> Tensor:
    return values.std(correction=int(len(values) > 1))


def _prefixed(prefix: str, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}_{name}": value for name, value in metrics.items()}
