"""Chooses tokens by how they rank in a whole mini-batch.

The driver does this once, from the old pass. A worker sees only a micro-batch, so its choice would depend on the split.
Each function takes and returns one array for each response. It chooses only among the unmasked tokens.
"""

from collections.abc import Sequence

import numpy as np

from conf.actor_schema import PolicyLossConfig
from trainer.algorithms.padding import Ragged

# Responses that start alike have equal entropies there, up to a rounding that depends on the micro-batch.
_TIE_TOLERANCE = 1e-5


def high_entropy_tokens(entropy: Ragged, masks: Ragged, share: float) -> list[np.ndarray]:
    """Marks the tokens whose entropy is at least the `1 - share` quantile."""
    values = _unmasked(entropy, masks)
    threshold = np.quantile(values, 1 - share) if len(values) else 0.0
    return _by_response(values >= threshold - _TIE_TOLERANCE * abs(threshold), masks)


def high_covariance_tokens(
    advantages: Ragged, log_probs: Ragged, masks: Ragged, config: PolicyLossConfig, seed: Sequence[int]
) -> list[np.ndarray]:
    """Marks the tokens that `clip_cov` or `kl_cov` treats apart."""
    covariances = _centred(_unmasked(advantages, masks)) * _centred(_unmasked(log_probs, masks))
    if config.loss_mode == "kl_cov":
        share, candidates, priorities = config.kl_cov_ratio, np.arange(len(covariances)), covariances
    else:
        share = config.clip_cov_ratio
        candidates = np.flatnonzero((config.clip_cov_lb < covariances) & (covariances < config.clip_cov_ub))
        # Every token gets a draw, so that one which rounding moves across a bound does not change the others' draws.
        priorities = np.random.default_rng(seed).random(len(covariances))[candidates]
    chosen = np.zeros(len(covariances), bool)
    if count := min(max(1, int(share * len(covariances))), len(candidates)):
        chosen[candidates[np.argpartition(-priorities, count - 1)[:count]]] = True
    return _by_response(chosen, masks)


def _unmasked(arrays: Ragged, masks: Ragged) -> np.ndarray:
    return np.concatenate([values[mask] for values, mask in zip(arrays, masks, strict=True)], dtype=np.float64)


def _centred(values: np.ndarray) -> np.ndarray:
    return values - values.mean() if len(values) else values


def _by_response(marks: np.ndarray, masks: Ragged) -> list[np.ndarray]:
    """Puts one bool for each unmasked token back in its place."""
    result = np.concatenate(masks)
    result[result.copy()] = marks
    return np.split(result, np.cumsum([len(mask) for mask in masks])[:-1])
