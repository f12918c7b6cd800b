"""The forward passes before the update: old log-probs, reference log-probs and values."""

from collections.abc import Sequence

import numpy as np

from trainer.experience import Rollout, groups_of, samples_of
from trainer.metrics.step import StepMetrics
from trainer.roles.model_group import ModelWorkerGroup


def compute_old_log_probs(
    actor: ModelWorkerGroup, rollouts: Sequence[Rollout], metrics: StepMetrics, record_routes: bool = False
) -> None:
    """Sets each sample's `old_log_probs` and `entropy`. With `record_routes`, it also keeps the chosen experts."""
    with metrics.timer("old_log_prob"):
        if not rollouts:
            return
        if record_routes:
            result, routed = actor.infer_and_record_routes(groups_of(rollouts))
            for rollout, group in zip(rollouts, routed, strict=True):
                rollout.prompt = group.prompt
                for sample, response in zip(rollout.samples, group.responses, strict=True):
                    sample.response = response
        else:
            result = actor.infer(groups_of(rollouts))
        set_old_log_probs(rollouts, result.outputs)
    metrics.count("perf/computed_tokens", result.tokens)


def set_old_log_probs(rollouts: Sequence[Rollout], outputs: list[np.ndarray]) -> None:
    """Stores the outputs of one of the actor's passes as the samples' `old_log_probs` and `entropy`."""
    for sample, (log_probs, entropy, *_) in zip(samples_of(rollouts), outputs, strict=True):
        sample.old_log_probs, sample.entropy = log_probs, entropy


def compute_ref_log_probs(ref: ModelWorkerGroup, rollouts: Sequence[Rollout], metrics: StepMetrics) -> None:
    """Sets each sample's `ref_log_probs`."""
    with metrics.timer("ref"):
        result = ref.infer(groups_of(rollouts))
    for sample, (log_probs, _) in zip(samples_of(rollouts), result.outputs, strict=True):
        sample.ref_log_probs = log_probs.copy()  # A view would keep the unused entropy alive.
    metrics.count("perf/computed_tokens", result.tokens)


def compute_values(critic: ModelWorkerGroup, rollouts: Sequence[Rollout], metrics: StepMetrics) -> None:
    """Sets each sample's `values`."""
    with metrics.timer("values"):
        result = critic.infer(groups_of(rollouts))
    for sample, (values,) in zip(samples_of(rollouts), result.outputs, strict=True):
        sample.values = values
    metrics.count("perf/computed_tokens", result.tokens)
