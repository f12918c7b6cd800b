"""The stages from scores to advantages: the KL penalty, rejection sampling, the estimator and the truncation mask."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from statistics import mean

import numpy as np
import torch
from torch import Tensor

from conf.algorithm_schema import OVERLONG_REWARD, AlgorithmConfig, RolloutCorrectionConfig
from conf.errors import RunFailure, suggest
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
from trainer.experience import Reward, Rollout, Sample, samples_of
from trainer.metrics.step import StepMetrics

log = logging.getLogger(__name__)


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


def check_gdpo_keys(config: AlgorithmConfig, known: Collection[str]) -> None:
    """Ends the run if `gdpo` names a number that is not among those that the rewards have given so far."""
    known = ["score", *known]
    for key in config.gdpo_reward_keys or () if config.adv_estimator == "gdpo" else ():
        if key not in known:
            raise RunFailure(
                f"No reward has given {key}, which algorithm.gdpo_reward_keys names.{suggest(key, known)} "
                f"Choose among {', '.join(dict.fromkeys(known))}."
            )


def compute_advantages(
    rollouts: Sequence[Rollout],
    config: AlgorithmConfig,
    has_values: bool,
    reward_weights: Mapping[str, float] | None = None,
) -> None:
    """Sets each sample's `advantages` and `returns`. A left-out sample affects no other, and is masked whole.

    A built-in estimator is run on a few groups at a time, so that the whole batch is never padded.
    `reward_weights` has the weight of each reward in the score, by its name.
    """
    estimator = find_estimator(config.adv_estimator, config.adv_estimator_kwargs)
    rollouts, is_built_in = [rollout for rollout in rollouts if rollout.scores], config.adv_estimator in BUILT_IN
    samples, whitens, buckets = samples_of(rollouts), config.normalize_advantages, [rollouts]
    for sample in samples:
        if sample.reward.left_out:
            sample.accepted_mask = np.zeros_like(sample.accepted_mask)
    if is_built_in:
        longest = [max(len(sample.response) for sample in rollout.samples) for rollout in rollouts]
        buckets = [[rollouts[at] for at in bucket] for bucket in length_buckets(longest, len(rollouts[0].samples))]
        if isinstance(estimator, Whitened):
            estimator, whitens = estimator.estimator, True
    totals = torch.tensor([_total(sample) for sample in samples if not sample.reward.left_out], dtype=torch.float64)
    for bucket in buckets:
        inputs = replace(_inputs(bucket, has_values), step_totals=totals, reward_weights=reward_weights or {})
        if config.adv_estimator == "gdpo" or not is_built_in:
            inputs = replace(inputs, scores=_scores(bucket, inputs.reward_weights))
        if not is_built_in:
            inputs = replace(inputs, columns=[rollout.row.columns for rollout in bucket])
        _estimate(estimator, inputs, samples_of(bucket), config, torch.float64 if whitens else torch.float32)
    if whitens:
        _whiten_advantages(samples, config.whiten_over)


def mask_truncated(rollouts: Sequence[Rollout], step: int) -> None:
    """Takes the responses that a length limit cut out of every loss term. Call it once they have advantages."""
    samples = samples_of(rollouts)
    for sample in samples:
        if sample.response.truncated:
            sample.is_masked = True
            sample.accepted_mask, sample.advantages = map(np.zeros_like, (sample.accepted_mask, sample.advantages))
    if all(sample.is_masked for sample in samples):
        log.warning(
            "Every response of step %d is truncated, so algorithm.mask_truncated_completions leaves nothing to train "
            "on. Raise data.max_response_length.",
            step,
        )


def _inputs(rollouts: Sequence[Rollout], has_values: bool) -> AdvantageInput:
    """Pads whole groups."""
    samples, baselines = samples_of(rollouts), [rollout.baseline for rollout in rollouts]
    left_out = torch.tensor([[sample.reward.left_out for sample in rollout.samples] for rollout in rollouts])
    return AdvantageInput(
        rewards=_token_rewards(samples, left_out),
        mask=pad([sample.accepted_mask for sample in samples]),
        group_size=len(rollouts[0].samples),
        values=pad([sample.values for sample in samples]).double() if has_values else None,
        baselines=None if None in baselines else torch.tensor(baselines, dtype=torch.float64),
        left_out=left_out,
    )


def _total(sample: Sample) -> float:
    return sample.reward.score - (0.0 if sample.kl_penalty is None else float(sample.kl_penalty.sum()))


def _scores(rollouts: Sequence[Rollout], rewards: Collection[str]) -> dict[str, Tensor]:
    """Returns `AdvantageInput.scores`. Each of `rewards` is in it, even if it applied to none of these responses."""
    numbers = [_named_numbers(sample.reward) for sample in samples_of(rollouts)]
    names = dict.fromkeys([*rewards, *(name for own in numbers for name in own)])
    return {
        name: torch.tensor([own.get(name, math.nan) for own in numbers], dtype=torch.float64).view(len(rollouts), -1)
        for name in names
    }


def _named_numbers(reward: Reward) -> dict[str, float]:
    if reward.left_out:
        return {}
    penalty = {} if reward.overlong_penalty is None else {OVERLONG_REWARD: reward.overlong_penalty}
    return {**reward.details, "score": reward.score, **penalty, **reward.parts}


def _estimate(
    estimator: Estimator, inputs: AdvantageInput, samples: list[Sample], config: AlgorithmConfig, dtype: torch.dtype
) -> None:
    """Calls the estimator, and stores its results in the samples. The advantages are stored in `dtype`."""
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


def _whiten_advantages(samples: list[Sample], over: str) -> None:
    """Whitens the advantages over all accepted tokens of the batch, or over its responses' means of those.

    If the estimator gave no returns, `returns` is the same array as `advantages`, and is replaced with it.
    """
    advantages = torch.from_numpy(np.concatenate([sample.advantages for sample in samples]))
    mask = torch.from_numpy(np.concatenate([sample.accepted_mask for sample in samples]))
    means = None
    if over == "responses":
        accepted = (sample.advantages[sample.accepted_mask] for sample in samples)
        means = torch.tensor([values.mean() for values in accepted if len(values)], dtype=torch.float64)
    whitened = whiten(advantages, mask, means).float().split([len(sample.response) for sample in samples])
    for sample, values in zip(samples, map(Tensor.numpy, whitened), strict=True):
        sample.advantages, sample.returns = values, values if sample.returns is sample.advantages else sample.returns
