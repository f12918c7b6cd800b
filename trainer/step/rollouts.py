"""Draws a step's prompts, and has them answered and scored."""

import contextlib
import functools
import itertools
import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from conf.errors import RunFailure
from trainer.data.rows import Row
from trainer.data.sampler import RowSampler
from trainer.experience import Rollout, scores_of
from trainer.job import Job
from trainer.metrics.step import StepMetrics
from trainer.rewards.shaping import is_tied, with_overlong_penalty
from trainer.roles.data_loader import Batch, BatchFuture, DataLoader, RowFailure
from trainer.roles.worker_groups import Roles
from trainer.step.pending_rollout import read_ahead, write_ahead
from trainer.step.sampling_params import training_sampling
from workers.batch import Group
from workers.cluster.group import Pending

log = logging.getLogger(__name__)

# Without a limit on rounds, the filter gives up after this many in a row that keep nothing.
MAX_FRUITLESS_ROUNDS = 10
# A run whose filter keeps nothing in its first steps would never learn. Later it means that the rows are mastered.
MAX_FIRST_EMPTY_STEPS = 5


class Generation(NamedTuple):
    """A batch that the engine was given."""

    position: tuple[int, int]  # Of the order, before these rows.
    rows: list[Row]
    groups: Pending[list[Group]]


class Round(NamedTuple):
    """A batch that was answered, while its rewards may still be under way."""

    rows: list[Row]
    groups: list[Group]
    scoring: Pending[list[Rollout]]


class Collector:
    def __init__(self, job: Job, roles: Roles, loader: DataLoader) -> None:
        self.job = job
        self.roles = roles
        self.loader = loader
        self.config = config = job.config
        self.order = RowSampler(
            len(job.train_rows), config.data.train_batch_size, config.data.shuffle, config.trainer.seed
        )
        self.has_kept = False
        self._has_experts = config.replay_mode == "R3"
        self._next_batch: BatchFuture | None = None
        self._ahead: Generation | None = None

    def collect(self, step: int, metrics: StepMetrics) -> Round:
        """What to train on. The filter may leave nothing."""
        if self.config.algorithm.filter_groups.enable:
            kept = self._collect_untied(step, metrics)
            collected = Round([rollout.row for rollout in kept], [rollout.group for rollout in kept], lambda: kept)
        else:
            collected = self._round(step, 1, metrics)
        metrics.count("training/epoch", self.order.epoch)
        return collected

    def start_baselines(self, rows: list[Row], groups: list[Group], step: int, metrics: StepMetrics) -> Pending[Tensor]:
        """ReMax's, [groups]: the score of one more, greedy, response to each prompt."""
        greedy = replace(training_sampling(self.config, step, 1), n=1, temperature=0.0)
        with metrics.timer("gen_max"):
            scoring = self._start_scoring(rows, self.roles.generate([own.prompt for own in groups], greedy), step)

        def scores() -> Tensor:
            with metrics.timer("reward"):
                return scores_of(scoring())

        return scores

    def start_ahead(self, step: int, metrics: StepMetrics) -> None:
        """Has the present weights generate the first round of `step`, the next one."""
        if step <= self.job.total_steps:
            self._ahead = self._start_round(step, 1, metrics)
            self._start_decoding(metrics)
        elif self.config.trainer.save_freq > 0:  # So that a run which is extended equals a longer one.
            with contextlib.suppress(RowFailure):  # This run never trains on those rows.
                self._ahead = self._start_round(step, 1, metrics)

    def finish_ahead(self, metrics: StepMetrics) -> None:
        """No call is under way between steps, so validating and saving find the engine free."""
        if self._ahead:
            with metrics.timer("gen"):
                self._ahead.groups()

    def position(self) -> tuple[int, int]:
        """In the rows. A round ahead is not used up yet, so a run that lacks its responses draws it again."""
        return self._ahead.position if self._ahead else self.order.position()

    def save_ahead(self, folder: Path, step: int) -> None:
        if self._ahead:
            write_ahead(folder, self._ahead.groups(), training_sampling(self.config, step, 1), self._has_experts)

    def load_ahead(self, folder: Path, step: int) -> None:
        """Once the order is back at the checkpoint's position."""
        if not self.config.is_async or step > self.job.total_steps:
            return
        position, self._next_batch = self.order.position(), self._start_loading()
        _, prompts = self._next_batch.result()
        if groups := read_ahead(folder, prompts, training_sampling(self.config, step, 1), self._has_experts):
            self._ahead = Generation(position, self._draw(step)[0], lambda: groups)

    def _round(self, step: int, number: int, metrics: StepMetrics) -> Round:
        if self.config.is_async:
            metrics.add("training/staleness", float(self._ahead is not None))
        generation, self._ahead = self._ahead or self._start_round(step, number, metrics), None
        metrics.count("data/skipped_rows", self.config.data.train_batch_size - len(generation.rows))
        with metrics.timer("gen"):
            groups = generation.groups()
        self._start_decoding(metrics)
        with metrics.timer("reward"):
            return Round(generation.rows, groups, self._start_scoring(generation.rows, groups, step))

    def _start_round(self, step: int, number: int, metrics: StepMetrics) -> Generation:
        with metrics.timer("update_weights"):
            self.roles.sync_weights()
        with metrics.timer("gen"):
            position = self.order.position()
            rows, prompts = self._draw(step)
            groups = self.roles.start_generating(prompts, training_sampling(self.config, step, number))
        return Generation(position, rows, functools.cache(groups))

    def _draw(self, step: int) -> Batch:
        batch = (self._next_batch or self._start_loading()).result()
        self.order.batches_drawn += 1
        self._next_batch = self._start_loading() if step < self.job.total_steps else None
        return batch

    def _start_decoding(self, metrics: StepMetrics) -> None:
        """The next batch is read while this one generates, and decoded while it trains."""
        if self._next_batch:
            with metrics.timer("gen"):
                self._next_batch.hand_over()

    def _start_loading(self) -> BatchFuture:
        return self.loader.start(self.job.train_rows, self.order.upcoming())

    def _start_scoring(self, rows: list[Row], groups: list[Group], step: int) -> Pending[list[Rollout]]:
        scoring = self.roles.start_scoring(rows, groups, step)
        shaping, limit = self.config.reward.reward_kwargs, self.config.data.max_response_length
        return lambda: [with_overlong_penalty(rollout, shaping, limit) for rollout in scoring()]

    def _collect_untied(self, step: int, metrics: StepMetrics) -> list[Rollout]:
        settings, wanted = self.config.algorithm.filter_groups, self.config.data.train_batch_size
        kept: list[Rollout] = []
        fruitless = 0
        for number in itertools.count(1):
            scoring = self._round(step, number, metrics).scoring
            with metrics.timer("reward"):
                rollouts = scoring()
            untied = [rollout for rollout in rollouts if not is_tied(rollout, settings.metric)]
            kept += untied
            fruitless = 0 if untied else fruitless + 1
            metrics.count("train/num_gen_batches", 1)
            metrics.count("train/discarded_groups", len(rollouts) - len(untied))
            if rollouts:  # Every row may have been skipped.
                metrics.add("train/unfiltered_score/mean", scores_of(rollouts).mean().item())
            if len(kept) >= wanted:
                break
            if number == settings.max_num_gen_batches or (
                settings.max_num_gen_batches <= 0 and fruitless == MAX_FRUITLESS_ROUNDS
            ):
                log.warning(
                    "Step %d trains on %d of %d groups: in %d rounds all others tied. The rows may be too easy or "
                    "too hard; algorithm.filter_groups.max_num_gen_batches allows more rounds.",
                    *(step, len(kept), wanted, number),
                )
                break
        self.has_kept |= bool(kept)
        if not self.has_kept and step >= min(MAX_FIRST_EMPTY_STEPS, self.job.total_steps):
            raise RunFailure(
                f"In {self.order.batches_drawn} rounds every group tied, so nothing was trained. Check the reward, "
                "or raise algorithm.filter_groups.max_num_gen_batches if the rows are very hard."
            )
        metrics.count("train/kept_groups", min(len(kept), wanted))
        return kept[:wanted]
