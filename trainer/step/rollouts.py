"""Collects a step's rollouts: draws prompts, syncs the weights, generates, and submits the responses for scoring."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Self

from trainer.data.rows import Row
from trainer.data.sampler import RowSampler
from trainer.experience import Rollout, Sample, samples_of
from trainer.job import Job
from trainer.metrics.step import StepMetrics
from trainer.rewards.shaping import apply_overlong_penalty
from trainer.roles.data_loader import RowFailure
from trainer.roles.generation import OnProgress
from trainer.roles.reward_group import RewardWorkerGroup, Scoring
from trainer.roles.rollout_group import RolloutWorkerGroup
from trainer.roles.worker_groups import Roles
from trainer.step.dynamic_sampling import GroupFilter, is_tied
from trainer.step.pending_rollout import load_responses, save_responses
from trainer.step.prompts import PromptPrefetcher
from trainer.step.sampling_params import training_sampling
from workers.batch import Group
from workers.cluster.group import Pending
from workers.rollout.engine import SamplingParams


class PendingRollout(NamedTuple):
    """A batch of prompts that the engine has been given."""

    data_position: tuple[int, int]  # The sampler's position before it drew these rows.
    rows: list[Row]
    groups: Callable[[OnProgress], list[Group]]  # It waits for them.
    scoring: Scoring


def _already_scored() -> None:
    """Does nothing, since dynamic sampling has already waited for the rewards."""


@dataclass
class RolloutCollector:
    """Produces each step's rollouts. In an asynchronous run, the engine works on the next step's meanwhile."""

    prompts: PromptPrefetcher
    engine: RolloutWorkerGroup
    rewards: RewardWorkerGroup
    sampling: SamplingParams
    shape_rewards: Callable[[list[Sample]], None]
    group_filter: GroupFilter
    total_steps: int
    is_async: bool
    saves_checkpoints: bool
    returns_experts: bool  # Under routing replay R3, the engine reports the experts that it chose.
    _pending: PendingRollout | None = None

    @classmethod
    def from_job(cls, job: Job, roles: Roles) -> Self:
        config, data = job.config, job.config.data
        sampler = RowSampler(len(job.train_rows), data.train_batch_size, data.shuffle, config.trainer.seed)
        return cls(
            prompts=PromptPrefetcher(roles.loader, job.train_rows, sampler),
            engine=roles.rollout,
            rewards=roles.reward,
            sampling=training_sampling(config),
            shape_rewards=functools.partial(
                apply_overlong_penalty, config=config.reward.reward_kwargs, max_response_length=data.max_response_length
            ),
            group_filter=GroupFilter(config.algorithm.filter_groups, data.train_batch_size, job.total_steps),
            total_steps=job.total_steps,
            is_async=config.is_async,
            saves_checkpoints=config.trainer.save_freq > 0,
            returns_experts=config.replay_mode == "R3",
        )

    def collect(self, step: int, metrics: StepMetrics) -> tuple[list[Rollout], Pending[None]]:
        """Returns the rollouts to train on, which may be none, and a function that waits for their rewards."""

        def scored_round(number: int) -> list[Rollout]:
            rollouts, scoring = self._generate(step, number, metrics)
            self._score_round(rollouts, scoring, metrics)()
            return rollouts

        if self.group_filter.config.enable:
            rollouts = self.group_filter.fill_batch(scored_round, step, metrics)
            self.group_filter.check_progress(step, self.prompts.sampler.batches_drawn)
            wait_for_rewards: Pending[None] = _already_scored
        else:
            rollouts, scoring = self._generate(step, 1, metrics)
            wait_for_rewards = self._score_round(rollouts, scoring, metrics)
        metrics.count("training/epoch", self.prompts.sampler.epoch)
        return rollouts, wait_for_rewards

    def submit_baselines(self, rollouts: list[Rollout], step: int, metrics: StepMetrics) -> Pending[None]:
        """Generates ReMax's greedy response to each prompt. The returned function sets its score as `baseline`.

        If a greedy response is left out, so is its whole group, which then has nothing to be compared with.
        """
        rows, prompts = [rollout.row for rollout in rollouts], [rollout.prompt for rollout in rollouts]
        with metrics.timer("gen_max"):
            sampling, scoring = replace(self._sampling(step, 1), n=1, temperature=0.0), self.rewards.start(rows, step)
            self.engine.sync_weights()
            groups = self.engine.submit(prompts, sampling, scoring.add).wait()
        greedy = list(map(Rollout.from_group, rows, groups))
        wait_for_rewards = self._submit_rewards(greedy, scoring, metrics)

        def set_baselines() -> None:
            wait_for_rewards()
            for rollout, greedy_rollout in zip(rollouts, greedy, strict=True):
                rollout.baseline = greedy_rollout.samples[0].reward.reported_score
                if rollout.baseline is None:
                    metrics.count("rewards/left_out", len(rollout.scores))
                    for sample in rollout.samples:
                        sample.reward = replace(sample.reward, left_out=True)

        return set_baselines

    def submit_next_rollout(self, next_step: int, metrics: StepMetrics) -> None:
        """Starts generating the next step's first round with the current weights, so it is one step off-policy."""
        if next_step <= self.total_steps:
            self._pending = self._submit(next_step, 1, metrics)
            with metrics.timer("data"):
                self.prompts.start_preprocessing()
        elif self.saves_checkpoints:  # A run that is later extended must equal one that was longer from the start.
            with contextlib.suppress(RowFailure):  # This run never trains on those rows.
                self._pending = self._submit(next_step, 1, metrics)

    def wait_for_next_rollout(self, metrics: StepMetrics) -> None:
        """Waits for `submit_next_rollout`, so that validation and saving find the engine free between steps."""
        if self._pending:
            with metrics.timer("gen"):
                self._pending.groups(metrics.show_groups)

    def save_next_rollout(self, folder: Path, next_step: int) -> None:
        if self._pending:
            groups = self._pending.groups(lambda *_: None)
            save_responses(folder, groups, self._sampling(next_step, 1), self.returns_experts)

    def load_next_rollout(self, folder: Path, next_step: int) -> None:
        """Takes the next step's responses from a checkpoint, if it has them. Call `load_state_dict` first."""
        if next_step > self.total_steps:
            return
        position, (rows, prompts) = self.prompts.sampler.position(), self.prompts.peek()
        if groups := load_responses(folder, prompts, self._sampling(next_step, 1), self.returns_experts):
            self.prompts.draw(prefetch=next_step < self.total_steps)
            self._pending = PendingRollout(position, rows, lambda _: groups, self.rewards.start(rows, next_step))

    def state_dict(self) -> dict[str, Any]:
        # A pending rollout's rows do not count as used, so a run that cannot load its responses draws them again.
        position = self._pending.data_position if self._pending else self.prompts.sampler.position()
        return {"data_position": position, "filter_has_kept": self.group_filter.has_kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.prompts.sampler.seek(*state["data_position"])
        self.group_filter.has_kept = state["filter_has_kept"]

    def _generate(self, step: int, round_number: int, metrics: StepMetrics) -> tuple[list[Rollout], Scoring]:
        """Returns one batch of rollouts, whose scoring may have begun: the pending one if any, or else a new one."""
        if self.is_async:
            metrics.add("training/staleness", float(self._pending is not None))
        pending, self._pending = self._pending or self._submit(step, round_number, metrics), None
        metrics.count("data/skipped_rows", self.prompts.sampler.batch_size - len(pending.rows))
        with metrics.timer("gen"):
            groups = pending.groups(metrics.show_groups)
        with metrics.timer("data"):
            self.prompts.start_preprocessing()
        return list(map(Rollout.from_group, pending.rows, groups)), pending.scoring

    def _submit(self, step: int, round_number: int, metrics: StepMetrics) -> PendingRollout:
        with metrics.timer("update_weights"):
            self.engine.sync_weights()
        with metrics.timer("data"):
            position = self.prompts.sampler.position()
            rows, prompts = self.prompts.draw(prefetch=step < self.total_steps)
        with metrics.timer("gen"):
            sampling, scoring = self._sampling(step, round_number), self.rewards.start(rows, step)
            if step > self.total_steps:  # These responses are only saved, so nothing scores them.
                return PendingRollout(position, rows, self.engine.submit(prompts, sampling).wait, scoring)
            return PendingRollout(position, rows, self.engine.submit(prompts, sampling, scoring.add).wait, scoring)

    def _score_round(self, rollouts: list[Rollout], scoring: Scoring, metrics: StepMetrics) -> Pending[None]:
        """Starts scoring one round's rollouts. The returned function waits, and counts what carries no signal."""
        wait_for_rewards = self._submit_rewards(rollouts, scoring, metrics)

        def wait() -> None:
            wait_for_rewards()
            metrics.count("rewards/left_out", sum(sample.reward.left_out for sample in samples_of(rollouts)))
            if ties := [is_tied(rollout) for rollout in rollouts if rollout.scores]:
                metrics.add("rewards/tied_group_ratio", fmean(ties))

        return wait

    def _submit_rewards(self, rollouts: list[Rollout], scoring: Scoring, metrics: StepMetrics) -> Pending[None]:
        with metrics.timer("reward"):
            pending = scoring.submit(rollouts)

        def wait() -> None:
            with metrics.timer("reward"):
                pending()
                self.shape_rewards(samples_of(rollouts))
            metrics.count_all(self.rewards.aggregator.take_counts())
            metrics.add_all(self.rewards.aggregator.take_shares())

        return wait

    def _sampling(self, step: int, round_number: int) -> SamplingParams:
        return replace(self.sampling, step=step, stream=round_number)
