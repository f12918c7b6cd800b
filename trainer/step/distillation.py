"""Distillation's stages of a step: the teachers' pass, and the student's optimizer steps."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from conf.distillation_schema import TEACHER, DistillationConfig
from trainer.algorithms.distillation import PREFIX, DistillationObjective, DistributionObjective, token_losses
from trainer.algorithms.objective import PolicyObjective
from trainer.experience import Rollout, Sample, groups_of, samples_of
from trainer.layout.teachers import teacher_of
from trainer.metrics.step import StepMetrics
from trainer.roles.model_group import UpdateResult
from trainer.roles.teacher_group import TeacherGroup, TeacherScores
from trainer.step.optimizer_step import OptimizerStep
from workers.batch import Objective, TokenLogProbs
from workers.models.distributions import TeacherHeads, TokenDivergences


class StudentStep(OptimizerStep):
    """The actor's optimizer step, with the teacher in its objective. `run_teachers` and `finish` frame a batch's."""

    def __init__(
        self,
        plain: OptimizerStep,
        teachers: TeacherGroup,
        config: DistillationConfig,
        comparison: type[DistributionObjective] = DistributionObjective,
    ) -> None:
        """`comparison` is the objective of the losses that compare distributions."""
        super().__init__(plain.role, plain.workers, plain.flops, plain.guard)
        self.teachers, self.config, self.comparison = teachers, config, comparison
        self._scores: dict[Sample, TeacherScores] = {}
        self._extremes: list[float] = []  # Of each update's token losses.

    def run_teachers(self, rollouts: Sequence[Rollout], metrics: StepMetrics) -> None:
        """Has each group scored by its row's teacher."""
        by_teacher = defaultdict(list)
        for rollout in rollouts:
            by_teacher[teacher_of(self.config, rollout.row)].append(rollout)
        self._scores = {}
        with metrics.timer(TEACHER):
            for teacher, own in by_teacher.items():
                assert teacher is not None, "The checks before the run refuse a row without a teacher."
                scores, tokens = self.teachers.score(teacher, groups_of(own))
                self._scores.update(zip(samples_of(own), scores, strict=True))
                metrics.count("perf/computed_tokens", tokens)

    def __call__(
        self,
        rollouts: Sequence[Rollout],
        objective: Objective[Any],
        lr: float,
        metrics: StepMetrics,
        default_metrics: dict[str, float] | None = None,
    ) -> UpdateResult:
        assert isinstance(objective, PolicyObjective)
        config, scores = self.config, [self._scores[sample] for sample in samples_of(rollouts)]
        log_probs = [own.log_probs for own in scores]
        taught = DistillationObjective(config, objective, log_probs)
        if compares := config.distillation_loss.compares_distributions:
            heads = TeacherHeads(self.teachers.heads, config.teacher_temperature)
            taught = self.comparison(config, objective, log_probs, [own.target for own in scores], heads)
        result = super().__call__(rollouts, taught, lr, metrics)
        fields = torch.from_numpy(np.concatenate(result.outputs, axis=1))
        output = TokenDivergences(*fields) if compares else TokenLogProbs(*fields)
        losses = token_losses(config, output, torch.from_numpy(np.concatenate(log_probs)))
        if len(accepted := losses.numpy()[np.concatenate(objective.mask)]):
            self._extremes += [float(accepted.min()), float(accepted.max())]
        return result

    def metric_name(self, name: str) -> str:
        return name if name.startswith(PREFIX) else super().metric_name(name)

    def finish(self, metrics: StepMetrics) -> None:
        """Logs the range of the batch's token losses, and frees the teachers' distributions."""
        if self._extremes:
            metrics.add_all({"loss_min": min(self._extremes), "loss_max": max(self._extremes)}, PREFIX)
        self._scores, self._extremes = {}, []
