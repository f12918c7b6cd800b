"""Rollout correction: importance-sampling (IS) weights and rejection sampling for the train-inference mismatch.

`log_ratio` is the trainer's log-prob minus the engine's. It and `mask` are [responses, tokens]. A result with one
number for each response has shape [responses, 1], so that it broadcasts over the tokens.
"""

import numpy as np
import torch
from torch import Tensor

from conf.algorithm_schema import RolloutCorrectionConfig
from conf.thresholds import RejectionRule, rejection_rules, weight_band
from trainer.algorithms.padding import Ragged, map_padded, padded_buckets
from trainer.algorithms.running_stats import RunningStats

LOG_BOUND = 20


def raw_weights(log_ratio: Tensor, mask: Tensor, level: str | None) -> Tensor:
    """Returns the probability ratio of each token, or by `level` each response's product or geometric mean of them."""
    if level in ("sequence", "geometric"):
        log_ratio = (log_ratio * mask).sum(dim=1, keepdim=True)
    if level == "geometric":
        log_ratio = log_ratio / mask.sum(dim=1, keepdim=True).clamp(min=1)
    return log_ratio.clamp(-LOG_BOUND, LOG_BOUND).exp()


def bounded_weights(log_ratio: Tensor, mask: Tensor, config: RolloutCorrectionConfig) -> Tensor:
    """Returns the ratios truncated at `rollout_is_threshold`, or set to zero outside it if it has two sides."""
    raw, band = raw_weights(log_ratio, mask, config.rollout_is), weight_band(config)
    return raw * ((raw >= band.low) & (raw <= band.high)) if band.two_sided else raw.clamp(max=band.high)


def weight_normalizer(trainer: Ragged, engine: Ragged, masks: Ragged, config: RolloutCorrectionConfig) -> float:
    """Returns the divisor of the IS weights: their mean under `rollout_is_batch_normalize`, and otherwise 1."""
    if not config.rollout_is_batch_normalize:
        return 1.0
    weights = RunningStats()
    for trainer_log_probs, engine_log_probs, mask in padded_buckets(trainer, engine, masks):
        weights.add(unmasked(bounded_weights(trainer_log_probs.double() - engine_log_probs, mask, config), mask))
    return weights.mean if weights.mean > 1e-8 else 1.0


def importance_weights(
    trainer: Ragged, engine: Ragged, masks: Ragged, config: RolloutCorrectionConfig
) -> list[np.ndarray]:
    """Returns the IS weight of each token of a whole batch, in the dtype of the trainer's log-probs."""
    normalizer = weight_normalizer(trainer, engine, masks, config)

    def weights(trainer_log_probs: Tensor, engine_log_probs: Tensor, mask: Tensor) -> Tensor:
        bounded = bounded_weights(trainer_log_probs.double() - engine_log_probs, mask, config)
        return (bounded * mask / normalizer).to(trainer_log_probs.dtype)

    return map_padded(weights, trainer, engine, masks)


def rejection_statistic(log_ratio: Tensor, mask: Tensor, mode: str) -> Tensor:
    """Returns the KL estimate that a rejection mode such as `seq_mean_k3` compares with its threshold."""
    scope, _, kind = mode.rpartition("_")
    log_ratio = log_ratio.clamp(-LOG_BOUND, LOG_BOUND)
    # k1 is the log of engine over trainer, which is the reciprocal of the IS weight.
    per_token = {"k1": -log_ratio, "k2": log_ratio.square() / 2, "k3": log_ratio.expm1() - log_ratio}[kind] * mask
    if scope == "token":
        return per_token
    if scope == "seq_max":  # It exists only for k2 and k3, which are never below the padding's zero.
        return per_token.amax(dim=1, keepdim=True)
    sums = per_token.sum(dim=1, keepdim=True)
    return sums if scope == "seq_sum" else sums / mask.sum(dim=1, keepdim=True).clamp(min=1)


def within_threshold(statistic: Tensor, rule: RejectionRule) -> Tensor:
    return (statistic >= rule.low) & (statistic <= rule.high)


def accepted_mask(log_ratio: Tensor, mask: Tensor, config: RolloutCorrectionConfig) -> Tensor:
    """Returns `mask` without the tokens that any of the `rollout_rs` modes rejects."""
    accepted = mask
    for rule in rejection_rules(config):
        accepted = torch.logical_and(accepted, within_threshold(rejection_statistic(log_ratio, mask, rule.mode), rule))
    return accepted


def unmasked(values: Tensor, mask: Tensor) -> Tensor:
    """Returns the unmasked values, flattened. With one value for each response, it drops fully masked responses."""
    return values[mask if values.shape == mask.shape else mask.any(dim=1, keepdim=True)]
