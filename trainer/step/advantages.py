"""The stages from scores to advantages: the KL penalty, rejection sampling and the estimator."""

from collections.abc import Sequence
from statistics import mean

import numpy as np
import torch
from torch import Tensor

from conf.algorithm_schema import AlgorithmConfig, RolloutCorrectionConfig
from trainer.algorithms.advantages import (
    BUILT_IN,
    AdvantageInput,
    Estimator,
    Whitened,
    estimate,
    find_estimator,
    whiten,
)
from trainer.algorithms.correction import accepted_mask
from trainer.algorithms.kl import KLController
from trainer.algorithms.padding import length_buckets, map_padded, pad, unpad
from trainer.experience import Rollout, Sample, samples_of
from trainer.metrics.step import StepMetrics


def apply_kl_penalty(
    rollouts: Sequence[Rollout], controller: KLController, correction: RolloutCorrectionConfig, metrics: StepMetrics
) -> None:
    """Sets each sample's `kl_penalty`. Under `bypass_mode` the engine's log-probs stand for the old policy's."""
    samples = samples_of(rollouts)
    penalties, kl_metrics = controller.penalties(
        [sample.response.log_probs if correction.bypass_mode else sample.old_log_probs for sample in samples],
        [sample.ref_log_probs for sample in samples],
        [sample.response.loss_mask for sample in samples],
    )
    for sample, penalty in zip(samples, penalties, strict=True):
        sample.kl_penalty = penalty
    metrics.add_all(kl_metrics, prefix="actor/")


def apply_rejection(rollouts: Sequence[Rollout], config: RolloutCorrectionConfig) -> None:
    """Removes from each sample's `accepted_mask` the tokens on which the trainer and the engine differ too much."""
    samples = samples_of(rollouts)
    masks = map_padded(
        lambda trainer, engine, mask: accepted_mask(trainer.double() - engine, mask, config),
        [sample.old_log_probs for sample in samples],
        [sample.response.log_probs for sample in samples],
        [sample.response.loss_mask for sample in samples],
    )
    for sample, mask in zip(samples, masks, strict=True):
        sample.accepted_mask = mask


def compute_advantages(rollouts: Sequence[Rollout], config: AlgorithmConfig, has_values: bool) -> None:
    """Sets each sample's `advantages` and `returns`. A left-out sample affects no other, and is masked whole.

    A built-in estimator is run on a few groups at a time, so that the whole batch is never padded.
    """
    estimator = find_estimator(config.adv_estimator)
    rollouts = [rollout for rollout in rollouts if rollout.scores]
    for sample in samples_of(rollouts):
        if sample.reward.left_out:
            sample.accepted_mask = np.zeros_like(sample.accepted_mask)
    if config.adv_estimator not in BUILT_IN:
        _estimate(estimator, rollouts, config, has_values, torch.float32)
        return
    longest = [max(len(sample.response) for sample in rollout.samples) for rollout in rollouts]
    for indices in length_buckets(longest, responses_each=len(rollouts[0].samples)):
        bucket = [rollouts[index] for index in indices]
        if isinstance(estimator, Whitened):
            _estimate(estimator.estimator, bucket, config, has_values, torch.float64)
        else:
            _estimate(estimator, bucket, config, has_values, torch.float32)
    if isinstance(estimator, Whitened):
        _whiten_advantages(samples_of(rollouts))


def _estimate(
    estimator: Estimator, rollouts: Sequence[Rollout], config: AlgorithmConfig, has_values: bool, dtype: torch.dtype
) -> None:
    """Pads whole groups, calls the estimator, and stores its results. The advantages are stored in `dtype`."""
    samples, baselines = samples_of(rollouts), [rollout.baseline for rollout in rollouts]
    left_out = torch.tensor([[sample.reward.left_out for sample in rollout.samples] for rollout in rollouts])
    inputs = AdvantageInput(
        rewards=_token_rewards(samples, left_out),
        mask=pad([sample.accepted_mask for sample in samples]),
        group_size=len(rollouts[0].samples),
        values=pad([sample.values for sample in samples]).double() if has_values else None,
        baselines=None if None in baselines else torch.tensor(baselines, dtype=torch.float64),
        left_out=left_out,
    )
    advantages, returns = estimate(estimator, inputs, config)
    lengths = [len(sample.response) for sample in samples]
    per_response = unpad(advantages.to(dtype), lengths)
    per_response_returns = per_response if returns is None else unpad(returns.float(), lengths)
    for sample, sample_advantages, sample_returns in zip(samples, per_response, per_response_returns, strict=True):
        sample.advantages, sample.returns = sample_advantages, sample_returns


def _token_rewards(samples: list[Sample], left_out: Tensor) -> Tensor:
    """Returns float64 [responses, longest]: each score on its response's last token, minus any KL penalty.

    A left-out response gets the mean total of its group's others. `left_out` is bool [groups, n].
    """
    rewards = np.zeros((len(samples), max(len(sample.response) for sample in samples)))
    for per_token, sample in zip(rewards, samples, strict=True):
        per_token[len(sample.response) - 1] = sample.reward.score
        if sample.kl_penalty is not None:
            per_token[: len(sample.response)] -= sample.kl_penalty
    for group, is_left_out in zip(rewards.reshape(*left_out.shape, -1), left_out.numpy(), strict=True):
        if is_left_out.any():
            group[is_left_out] = 0
            # This mean is exact, so a tie stays one.
            group[is_left_out, 0] = mean(group[~is_left_out].sum(axis=1).tolist())
    return torch.from_numpy(rewards)


def _whiten_advantages(samples: list[Sample]) -> None:
    """Whitens the advantages over all accepted tokens of the batch.

    If the estimator gave no returns, `returns` is the same array as `advantages`, and is replaced with it.
    """
    advantages = torch.from_numpy(np.concatenate([sample.advantages for sample in samples]))
    mask = torch.from_numpy(np.concatenate([sample.accepted_mask for sample in samples]))
    whitened = whiten(advantages, mask).float().split([len(sample.response) for sample in samples])
    for sample, values in zip(samples, map(Tensor.numpy, whitened), strict=True):
        sample.advantages, sample.returns = values, values if sample.returns is sample.advantages else sample.returns
