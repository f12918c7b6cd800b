"""Collects a step's rollouts: draws prompts, syncs the weights, generates, and submits the responses for scoring."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Self

from trainer.data.sampler import RowSampler
from trainer.experience import Rollout, Sample, samples_of
from trainer.job import Job
from trainer.metrics.episodes import off_policy_metrics
from trainer.metrics.step import StepMetrics
from trainer.rewards.shaping import apply_overlong_penalty
from trainer.roles.data_loader import RowFailure
from trainer.roles.generation import Generation
from trainer.roles.reward_group import RewardWorkerGroup, Scoring
from trainer.roles.rollout_group import RolloutWorkerGroup
from trainer.roles.worker_groups import Roles
from trainer.step.buffer_store import BufferStore
from trainer.step.dynamic_sampling import GroupFilter, is_tied
from trainer.step.episode_failures import EpisodeFailures
from trainer.step.prompts import PromptPrefetcher
from trainer.step.rollout_buffer import BufferedGroup, RolloutBuffer, RolloutSchedule
from trainer.step.sampling_params import training_sampling
from workers.cluster.group import Pending
from workers.rollout.engine import SamplingParams


class Round(NamedTuple):
    """The groups that the engine has been given at once: those of the buffer that have no scores yet."""

    data_position: tuple[int, int]  # The sampler's position before it drew any rows for them.
    groups: list[BufferedGroup]
    generation: Generation | None  # None if they come from a checkpoint.
    scoring: Scoring
    skipped_rows: int = 0


def _already_scored() -> None:
    """Does nothing, since the rewards have been waited for."""


@dataclass
class RolloutCollector:
    """Produces each step's rollouts. In an asynchronous run, the engine works on the next step's meanwhile."""

    prompts: PromptPrefetcher
    engine: RolloutWorkerGroup
    rewards: RewardWorkerGroup
    sampling: SamplingParams
    shape_rewards: Callable[[list[Sample]], None]
    group_filter: GroupFilter
    buffer: RolloutBuffer
    total_steps: int
    saves_checkpoints: bool
    store: BufferStore
    failures: EpisodeFailures
    _pending: Round | None = None

    @classmethod
    def from_job(cls, job: Job, roles: Roles) -> Self:
        config, data = job.config, job.config.data
        sampler = RowSampler(len(job.train_rows), data.rows_per_draw, data.shuffle, config.trainer.seed)
        prompts, sampling = PromptPrefetcher(roles.loader, job.train_rows, sampler), training_sampling(config)
        buffer = RolloutBuffer(RolloutSchedule.from_config(config))
        return cls(
            prompts=prompts,
            engine=roles.rollout,
            rewards=roles.reward,
            sampling=sampling,
            shape_rewards=functools.partial(
                apply_overlong_penalty, config=config.reward.reward_kwargs, max_response_length=data.max_response_length
            ),
            group_filter=GroupFilter(config.algorithm.filter_groups, data.train_batch_size, job.total_steps),
            buffer=buffer,
            total_steps=job.total_steps,
            saves_checkpoints=config.trainer.save_freq > 0,
            store=BufferStore(buffer, prompts, roles.rollout, sampling, with_experts=config.replay_mode == "R3"),
            failures=EpisodeFailures(data.train_batch_size),
        )

    @property
    def schedule(self) -> RolloutSchedule:
        return self.buffer.schedule

    def collect(self, step: int, metrics: StepMetrics) -> tuple[list[Rollout], Pending[None]]:
        """Returns the rollouts to train on, which may be none, and a function that waits for their rewards."""
        buffer, filters = self.buffer, self.group_filter.config.enable
        wait_for_rewards: Pending[None] = _already_scored
        for number in itertools.count(1):
            wait_for_rewards()
            finished, wait_for_rewards = self._finish_round(step, number, metrics)
            if filters:
                wait_for_rewards()
                wait_for_rewards = _already_scored
                tied = self.group_filter.tied([group.rollout for group in finished if group.rollout], metrics)
                buffer.discard(list(itertools.compress(finished, tied)))
            if self.schedule.max_span:
                buffer.discard(stale := buffer.stale(step))
                metrics.count("training/off_policy/dropped_groups", len(stale))
            if self._has_enough(step) or (filters and self._filter_gives_up(step)):
                break
        batch = buffer.take_batch()
        if filters:
            self.group_filter.finish_step(step, len(batch), self.prompts.sampler.batches_drawn, metrics)
        if self.schedule.carries_groups:
            metrics.count("training/off_policy/carried_groups", len(buffer.groups))
            metrics.count("training/off_policy/trained_groups", len(batch))
            metrics.add_all(off_policy_metrics((own for group in batch for own in group.progress.episodes), step - 1))
            if batch:
                metrics.add("training/staleness", fmean(group.span(step) - 1 for group in batch))
        metrics.count("training/epoch", self.prompts.sampler.epoch)
        return [group.rollout for group in batch if group.rollout], wait_for_rewards

    def submit_baselines(self, rollouts: list[Rollout], step: int, metrics: StepMetrics) -> Pending[None]:
        """Generates ReMax's greedy response to each prompt. The returned function sets its score as `baseline`.

        If a greedy response is left out, so is its whole group, which then has nothing to be compared with.
        """
        rows, prompts = [rollout.row for rollout in rollouts], [rollout.prompt for rollout in rollouts]
        with metrics.timer("gen_max"):
            sampling = replace(self._sampling(step, 1), n=1, temperature=0.0)
            scoring = self.rewards.start(rows, step, judged_together=self._judged_together)
            self.engine.sync_weights()
            groups = self.engine.submit(prompts, sampling, scoring.add, rows).wait()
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
            self._pending = self._start_round(next_step, 1, next_step - 2, metrics)
            with metrics.timer("data"):
                self.prompts.start_preprocessing()
        elif self.saves_checkpoints and not self.schedule.batches_ahead:
            # A run that is later extended must equal one that was longer from the start.
            with contextlib.suppress(RowFailure):  # This run never trains on those rows.
                self._pending = self._start_round(next_step, 1, next_step - 2, metrics)

    def wait_for_next_rollout(self, metrics: StepMetrics) -> None:
        """Waits for `submit_next_rollout`, unless the engine may go on into the next step."""
        if self._pending and self._pending.generation and not self.schedule.batches_ahead:
            with metrics.timer("gen"):
                self._pending.generation.wait(metrics.show_groups)

    def interrupt(self) -> None:
        """Stops an engine that runs ahead, so that validation and saving find it free."""
        if self._pending and self._pending.generation:
            self._pending.generation.wait(until=lambda: bool(self.schedule.batches_ahead))

    def save(self, folder: Path) -> None:
        """Writes what has been generated for later steps."""
        self.interrupt()
        self.store.save(folder, has_begun=bool(self._pending))

    def load(self, folder: Path, next_step: int) -> None:
        """Takes what a checkpoint has generated for later steps. Call `load_state_dict` first."""
        if next_step > self.total_steps:
            return
        position = self.prompts.sampler.position()
        has_begun, skipped = self.store.load(folder, lambda: self._draw(next_step))
        if has_begun:
            groups = [group for group in self.buffer.groups if not group.rollout]
            self._pending = Round(position, groups, None, self._scoring(groups, next_step), skipped)

    def state_dict(self) -> dict[str, Any]:
        position = self.prompts.sampler.position()
        if self._pending and not self.schedule.carries_groups:
            # Its rows do not count as used, so a run that cannot load its responses draws them again.
            position = self._pending.data_position
        return {"data_position": position, "filter_has_kept": self.group_filter.has_kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.prompts.sampler.seek(*state["data_position"])
        self.group_filter.has_kept = state["filter_has_kept"]

    def _has_enough(self, step: int) -> bool:
        """Returns whether the step needs no further round."""
        buffer, size = self.buffer, self.schedule.batch_size
        if self.schedule.batches_ahead:
            return buffer.has_batch(step)
        return not self.group_filter.config.enable or max(buffer.intake, len(buffer.complete)) >= size

    def _filter_gives_up(self, step: int) -> bool:
        buffer = self.buffer
        # Groups that were only interrupted may still fill the batch, without another draw.
        may_fill = self.schedule.batches_ahead and len(buffer.complete) < len(buffer.groups)
        if may_fill and not self.group_filter.may_draw(buffer.draws):
            return False
        return self.group_filter.gives_up(step, buffer.draws, len(buffer.complete))

    def _draw(self, step: int) -> int:
        """Fills the buffer with new groups, and returns the number of bad rows that were skipped."""
        size, skipped = self.prompts.sampler.batch_size, 0
        if not self.group_filter.may_draw(self.buffer.draws):
            return 0
        for _ in range(math.ceil(self.buffer.missing(self.total_steps - step + 1) / size)):
            sampling, drawn = self._sampling(step, self.buffer.draws + 1), self.prompts.draw(step < self.total_steps)
            self.buffer.add(
                [BufferedGroup(row, at, own, self.engine.new_group(row, own, sampling)) for at, row, own in drawn]
            )
            skipped += size - len(drawn)
        return skipped

    def _start_round(self, step: int, number: int, version: int, metrics: StepMetrics) -> Round:
        """Starts to generate new and unfinished groups, with the actor's weights after `version` steps."""
        buffer, runs_ahead = self.buffer, bool(self.schedule.batches_ahead)
        with metrics.timer("update_weights"):
            self.engine.sync_weights()
        with metrics.timer("data"):
            position, earlier = self.prompts.sampler.position(), len(buffer.groups)
            skipped = self._draw(step)
        with metrics.timer("gen"):
            buffer.renew_allowances(step, version, first=0 if number == 1 or runs_ahead else earlier)
            groups = [group for group in buffer.groups if not group.rollout]
            for group in groups:
                group.progress.version = version
            scoring = self._scoring(groups, step)
            # Responses for a step past the last are only saved, so nothing scores them.
            on_group = scoring.add if step <= self.total_steps else lambda *_: None
            generation = self.engine.start([group.progress for group in groups], on_group, runs_ahead)
        return Round(position, groups, generation, scoring, skipped)

    def _finish_round(self, step: int, number: int, metrics: StepMetrics) -> tuple[list[BufferedGroup], Pending[None]]:
        """Waits for the pending round, or else for a new one. Returns its complete groups, and starts scoring them."""
        schedule = self.schedule
        if schedule.is_async and not schedule.carries_groups:
            metrics.add("training/staleness", float(self._pending is not None))
        started, self._pending = self._pending or self._start_round(step, number, step - 1, metrics), None
        metrics.count("data/skipped_rows", started.skipped_rows)

        def may_stop() -> bool:
            return bool(schedule.batches_ahead) and self.buffer.has_batch(step)

        with metrics.timer("gen"):
            if started.generation:
                started.generation.wait(metrics.show_groups, may_stop)
        with metrics.timer("data"):
            self.prompts.start_preprocessing()
        indices = [index for index, group in enumerate(started.groups) if group.progress.is_complete]
        finished = [started.groups[index] for index in indices]
        rollouts = [Rollout.from_group(group.row, group.progress.group) for group in finished]
        for group, rollout in zip(finished, rollouts, strict=True):
            group.rollout = rollout
        wait_for_rewards = self._submit_rewards(rollouts, started.scoring, metrics, indices)

        def wait() -> None:
            """Also counts what carries no signal."""
            wait_for_rewards()
            metrics.count("rewards/left_out", sum(sample.reward.left_out for sample in samples_of(rollouts)))
            if ties := [is_tied(rollout) for rollout in rollouts if rollout.scores]:
                metrics.add("rewards/tied_group_ratio", fmean(ties))

        return finished, wait

    def _scoring(self, groups: list[BufferedGroup], step: int) -> Scoring:
        rows, all_finish = [group.row for group in groups], not self.schedule.carries_groups
        return self.rewards.start(rows, step, all_finish, self._judged_together)

    @property
    def _judged_together(self) -> int:
        """Where a round may finish only a part of a batch, a batch's responses. Otherwise 0."""
        size = self.schedule.batch_size
        return size * self.sampling.n if self.schedule.carries_groups or self.prompts.sampler.batch_size < size else 0

    def _submit_rewards(
        self, rollouts: list[Rollout], scoring: Scoring, metrics: StepMetrics, indices: Sequence[int] | None = None
    ) -> Pending[None]:
        metrics.count_all(self.failures.check(rollouts))
        with metrics.timer("reward"):
            pending = scoring.submit(rollouts, indices)

        def wait() -> None:
            with metrics.timer("reward"):
                pending()
                self.shape_rewards(samples_of(rollouts))
            metrics.count_all(self.rewards.aggregator.take_counts())
            metrics.add_all(self.rewards.aggregator.take_shares())

        return wait

    def _sampling(self, step: int, draw: int) -> SamplingParams:
        return replace(self.sampling, step=step, stream=draw)
