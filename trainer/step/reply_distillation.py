"""Distillation in which some steps are off-policy: they train on the rows' own replies, as GKD does."""

import random

from trainer.algorithms.distillation import PREFIX, ReplyObjective
from trainer.algorithms.objective import PolicyObjective
from trainer.algorithms.schedule import learning_rate
from trainer.episodes.demonstrations import Demonstration
from trainer.experience import Rollout, Sample, samples_of
from trainer.job import Job
from trainer.metrics.step import StepMetrics
from trainer.outputs.demonstration_dump import write_demonstrations
from trainer.roles.worker_groups import Roles
from trainer.step.distillation import StudentStep
from trainer.step.log_prob_check import LogProbCheck
from trainer.step.optimizer_step import loss_normalizer
from trainer.step.ppo import PPOStep


def is_on_policy(probability: float, seed: int, step: int) -> bool:
    """Draws a step's kind. The draw has no state, so a resumed run repeats it."""
    return random.Random(f"on-policy {seed} {step}").random() < probability


class ReplyDistillationStep(PPOStep):
    """The `Step` of a job with `distillation.on_policy_prob` below 1. Both kinds of step share one order of rows."""

    def __init__(self, job: Job, roles: Roles, log_prob_check: LogProbCheck | None = None) -> None:
        super().__init__(job, roles, log_prob_check)
        assert self.student
        self.job = job
        self.reply_student = StudentStep(self.student, roles.teacher, job.config.distillation, ReplyObjective)

    def train(self, step: int, metrics: StepMetrics) -> list[Rollout]:
        """Trains on one batch. An off-policy step generates nothing, so it has no rollouts to return."""
        config = self.job.config
        on_policy = is_on_policy(config.distillation.on_policy_prob, config.trainer.seed, step)
        metrics.add(f"{PREFIX}on_policy", float(on_policy))
        if on_policy:
            return super().train(step, metrics)
        if replies := self._load_replies(step, metrics):
            self.reply_student.run_teachers(replies, metrics)
            with metrics.timer("update_actor"):
                self._update(replies, step, metrics)
            self.reply_student.finish(metrics)
        return []

    def _load_replies(self, step: int, metrics: StepMetrics) -> list[Rollout]:
        """Returns the next batch, as one group for each row, whose only response is the row's reply."""
        config, prompts = self.job.config, self.collector.prompts
        with metrics.timer("data"):
            drawn = prompts.draw(prefetch=step < self.job.total_steps)
            prompts.start_preprocessing()
        batch = [(row, item) for _, row, item in drawn if isinstance(item, Demonstration)]
        assert len(batch) == len(drawn)
        metrics.count("training/epoch", prompts.sampler.epoch)
        metrics.count("data/skipped_rows", config.data.train_batch_size - len(batch))
        metrics.count("perf/total_num_tokens", sum(len(item) + len(item.response) for _, item in batch))
        write_demonstrations(config.trainer.rollout_data_dir, step, [[item] for _, item in batch], self.job.encoder)
        return [Rollout(row, item.prompt, [Sample(item.response)]) for row, item in batch]

    def _update(self, replies: list[Rollout], step: int, metrics: StepMetrics) -> None:
        """Takes the same optimizer steps as an on-policy step. No engine sampled the tokens, so none is corrected."""
        update, actor = self.update_actor, self.update_actor.config
        lr = learning_rate(actor.optim, step, self.job.total_steps)
        for epoch in range(actor.ppo_epochs):
            for batch in update.split(replies, step, epoch):
                masks = [sample.accepted_mask for sample in samples_of(batch)]
                advantages = [mask * 0.0 for mask in masks]
                objective = PolicyObjective(actor, loss_normalizer(batch, update.length_scale), masks, advantages)
                self.reply_student(batch, objective, lr, metrics)
