"""The metrics that describe a step's batch, under verl's names: scores, advantages, lengths and entropy."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, pstdev

import torch

from conf.algorithm_schema import RolloutCorrectionConfig
from conf.data_schema import DataConfig
from trainer.algorithms.padding import Ragged, padded_buckets
from trainer.algorithms.running_stats import RunningStats
from trainer.experience import Reward, Rollout, Sample, samples_of
from trainer.metrics.mismatch import mismatch_metrics


def batch_metrics(
    samples: list[Sample], correction: RolloutCorrectionConfig | None, has_values: bool
) -> dict[str, float]:
    """Describes the samples that were trained on. Without `correction`, the train-inference mismatch is omitted."""
    loss_masks, accepted = [item.response.loss_mask for item in samples], [item.accepted_mask for item in samples]
    scores = [sample.reward.score for sample in samples]
    penalties = [0.0 if sample.kl_penalty is None else float(sample.kl_penalty.sum()) for sample in samples]
    returns = _token_stats([sample.returns for sample in samples], accepted)
    metrics = {
        **_mean_max_min("critic/score", _stats(scores)),
        **_mean_max_min("critic/rewards", _stats([score - kl for score, kl in zip(scores, penalties, strict=True)])),
        **_mean_max_min("critic/advantages", _token_stats([sample.advantages for sample in samples], accepted)),
        **_mean_max_min("critic/returns", returns),
        "actor/entropy": _token_stats([sample.entropy for sample in samples], loss_masks).mean,
        **_reward_metrics([sample.reward for sample in samples]),
        **(_value_metrics(samples, returns) if has_values and returns.count > 1 else {}),
    }
    if correction:
        trainer, engine = [item.old_log_probs for item in samples], [item.response.log_probs for item in samples]
        metrics |= mismatch_metrics(trainer, engine, loss_masks, correction)
    return metrics


def _reward_metrics(rewards: list[Reward]) -> dict[str, float]:
    """Returns the mean of each extra number that the rewards gave, and the mean and deviation of each reward."""
    details, parts = defaultdict(list), defaultdict(list)
    for reward in rewards:
        for name, value in reward.details.items():
            details[name].append(value)
        for label, value in reward.parts.items():
            parts[label].append(value)
    metrics = {f"rewards/{name}/mean": fmean(values) for name, values in details.items()}
    for label, values in parts.items():
        metrics |= {f"rewards/{label}/mean": fmean(values), f"rewards/{label}/std": pstdev(values)}
    return dict(sorted(metrics.items()))


def _value_metrics(samples: list[Sample], returns: RunningStats) -> dict[str, float]:
    accepted = [sample.accepted_mask for sample in samples]
    errors = _token_stats([sample.returns - sample.values for sample in samples], accepted)
    return {
        **_mean_max_min("critic/values", _token_stats([sample.values for sample in samples], accepted)),
        "critic/vf_explained_var": 1 - errors.sample_std**2 / (returns.sample_std**2 + 1e-5),
    }


def length_metrics(rollouts: Sequence[Rollout], data: DataConfig) -> dict[str, float]:
    """Describes the lengths of all that was generated for a batch, left-out responses included."""
    prompts = [len(rollout.prompt) for rollout in rollouts for _ in rollout.samples]
    responses = [sample.response.sampled_tokens for sample in samples_of(rollouts)]
    # `max_model_len` can cut a response earlier. As in verl, one that stops exactly at the limit counts too.
    clipped = [
        sample.response.truncated or len(sample.response) == data.max_response_length for sample in samples_of(rollouts)
    ]
    return {
        **_mean_max_min("prompt_length", _stats(prompts)),
        "prompt_length/clip_ratio": prompts.count(data.max_prompt_length) / len(prompts),
        **_mean_max_min("response_length", _stats(responses)),
        "response_length/clip_ratio": fmean(clipped),
        "perf/total_num_tokens": sum(prompts) + sum(len(sample.response) for sample in samples_of(rollouts)),
    }


def _stats(values: Sequence[float]) -> RunningStats:
    stats = RunningStats()
    stats.add(torch.tensor(values, dtype=torch.float64))
    return stats


def _token_stats(arrays: Ragged, masks: Ragged) -> RunningStats:
    stats = RunningStats()
    for values, mask in padded_buckets(arrays, masks):
        stats.add(values[mask])
    return stats


def _mean_max_min(name: str, stats: RunningStats) -> dict[str, float]:
    """Returns the three metrics, or none if there are no values, as when every token was rejected."""
    return {f"{name}/mean": stats.mean, f"{name}/max": stats.max, f"{name}/min": stats.min} if stats.count else {}
