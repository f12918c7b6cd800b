"""One optimizer step of the actor or the critic, with its metrics."""

from collections.abc import Sequence
from typing import Any

from trainer.algorithms.loss_aggregation import LossNormalizer
from trainer.experience import Rollout, groups_of, samples_of
from trainer.metrics.flops import FlopCount
from trainer.metrics.step import StepMetrics
from trainer.roles.model_group import ModelWorkerGroup, UpdateResult
from trainer.step.nonfinite import NonFiniteGuard
from workers.batch import Objective


class OptimizerStep:
    """Updates one role's model on a mini-batch, and records the result under the role's name."""

    def __init__(self, role: str, workers: ModelWorkerGroup, flops: FlopCount, guard: NonFiniteGuard) -> None:
        self.role = role
        self.workers = workers
        self.flops = flops
        self.guard = guard

    def __call__(
        self,
        rollouts: Sequence[Rollout],
        objective: Objective[Any],
        lr: float,
        metrics: StepMetrics,
        default_metrics: dict[str, float] | None = None,
    ) -> UpdateResult:
        """Takes the step. `default_metrics` are logged wherever the objective reports no metric of that name."""
        role, result = self.role, self.workers.update(groups_of(rollouts), objective, lr)
        for name, value in {**(default_metrics or {}), "lr": lr, **result.metrics}.items():
            metrics.add(self.metric_name(name), value)
        metrics.count("perf/computed_tokens", result.tokens)
        metrics.count(f"perf/flops/{role}", self.flops.update_flops(result.micro_batches, result.cache_misses))
        self.guard.record(role, result, metrics)
        return result

    def metric_name(self, name: str) -> str:
        return f"{self.role}/{name}"


def loss_normalizer(mini_batch: Sequence[Rollout], length_scale: float) -> LossNormalizer:
    """Counts the responses and tokens of a whole mini-batch. A masked response counts, and its tokens do not."""
    samples = samples_of(mini_batch)
    loss_masks = [sample.accepted_mask if sample.is_masked else sample.response.loss_mask for sample in samples]
    return LossNormalizer.count(loss_masks, [sample.accepted_mask for sample in samples], length_scale)
