"""Weights and rejection for the gap between trainer and engine.

`gaps` is the trainer's log-prob less the engine's; it and `mask` are [responses, tokens]. A result
that is one number per response has shape [responses, 1], and so spreads over its tokens.
"""

import torch
from torch import Tensor

from conf.algorithm_schema import RolloutCorrectionConfig
from conf.thresholds import RejectionRule, rejection_rules, weight_band

LOG_BOUND = 20


def raw_weights(gaps: Tensor, mask: Tensor, level: str | None) -> Tensor:
    if level == "sequence":
        gaps = (gaps * mask).sum(dim=1, keepdim=True)
    return gaps.clamp(-LOG_BOUND, LOG_BOUND).exp()


def bounded_weights(gaps: Tensor, mask: Tensor, config: RolloutCorrectionConfig) -> Tensor:
    raw, band = raw_weights(gaps, mask, config.rollout_is), weight_band(config)
    return raw * ((raw >= band.low) & (raw <= band.high)) if band.two_sided else raw.clamp(max=band.high)


def normaliser(weights: Tensor, mask: Tensor, config: RolloutCorrectionConfig) -> float:
    """What `bounded_weights` are divided by."""
    mean = valid(weights, mask).mean().item()
    return mean if config.rollout_is_batch_normalize and mean > 1e-8 else 1.0


def importance_weights(gaps: Tensor, mask: Tensor, config: RolloutCorrectionConfig) -> Tensor:
    weights = bounded_weights(gaps, mask, config)
    return weights * mask / normaliser(weights, mask, config)


def rejection_statistic(gaps: Tensor, mask: Tensor, mode: str) -> Tensor:
    scope, _, kind = mode.rpartition("_")
    gaps = gaps.clamp(-LOG_BOUND, LOG_BOUND)
    # k1 is engine over trainer: the reciprocal of the weight.
    per_token = {"k1": -gaps, "k2": gaps.square() / 2, "k3": gaps.expm1() - gaps}[kind] * mask
    if scope == "token":
        return per_token
    if scope == "seq_max":  # Of k2 or k3, which are never below the padding's zero.
        return per_token.amax(dim=1, keepdim=True)
    sums = per_token.sum(dim=1, keepdim=True)
    return sums if scope == "seq_sum" else sums / mask.sum(dim=1, keepdim=True).clamp(min=1)


def passes(statistic: Tensor, rule: RejectionRule) -> Tensor:
    return (statistic >= rule.low) & (statistic <= rule.high)


def kept_tokens(gaps: Tensor, mask: Tensor, config: RolloutCorrectionConfig) -> Tensor:
    kept = mask
    for rule in rejection_rules(config):
        kept = torch.logical_and(kept, passes(rejection_statistic(gaps, mask, rule.mode), rule))
    return kept


def valid(values: Tensor, mask: Tensor) -> Tensor:
    """Flat: the values of real tokens or, if there is one a response, of responses that have any."""
    return values[mask if values.shape == mask.shape else mask.any(dim=1, keepdim=True)]
