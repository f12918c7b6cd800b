"""Draws a step's prompts, and has them answered and scored."""

import itertools
import logging
from dataclasses import replace

from torch import Tensor

from conf.errors import RunFailure
from trainer.algorithms.dapo import is_tied, with_overlong_penalty
from trainer.data.loader import Batch, Loader
from trainer.data.order import RowOrder
from trainer.data.rows import Row
from trainer.experience import Rollout, scores_of
from trainer.job import Job
from trainer.roles import Roles
from trainer.sampling import training_sampling
from trainer.tracking.metrics import StepMetrics
from workers.batch import Group
from workers.cluster.group import Pending

log = logging.getLogger(__name__)

# Without a limit on rounds, the filter gives up after this many in a row that keep nothing.
MAX_FRUITLESS_ROUNDS = 10
# A run whose filter keeps nothing in its first steps would never learn. Later it means that the rows are mastered.
MAX_FIRST_EMPTY_STEPS = 5


class Collector:
    def __init__(self, job: Job, roles: Roles, loader: Loader) -> None:
        self.job = job
        self.roles = roles
        self.loader = loader
        self.config = config = job.config
        self.order = RowOrder(
            len(job.train_rows), config.data.train_batch_size, config.data.shuffle, config.trainer.seed
        )
        self.has_kept = False
        self._next_batch: Pending[Batch] | None = None

    def collect(self, step: int, metrics: StepMetrics) -> tuple[list[Group], Pending[list[Rollout]]]:
        """The groups to train on, while their rewards may still be under way. The filter may leave none."""
        if self.config.algorithm.filter_groups.enable:
            kept = self._collect_untied(step, metrics)
            collected = [rollout.group for rollout in kept], lambda: kept
        else:
            collected = self._round(step, 1, metrics)
        metrics.count("training/epoch", self.order.epoch)
        return collected

    def greedy_scores(self, rollouts: list[Rollout], step: int) -> Tensor:
        """ReMax's baselines, [groups]: the score of one more, greedy, response to each prompt."""
        greedy = replace(training_sampling(self.config, step, 1), n=1, temperature=0.0)
        groups = self.roles.generate([rollout.group.prompt for rollout in rollouts], greedy)
        return scores_of(self._start_scoring([rollout.row for rollout in rollouts], groups, step)())

    def _round(self, step: int, number: int, metrics: StepMetrics) -> tuple[list[Group], Pending[list[Rollout]]]:
        with metrics.timer("update_weights"):
            self.roles.sync_weights()
        with metrics.timer("gen"):
            rows, prompts = (self._next_batch or self._start_loading())()
            self.order.batches_drawn += 1
            self._next_batch = self._start_loading() if step < self.job.total_steps else None
            metrics.count("data/skipped_rows", self.config.data.train_batch_size - len(rows))
            groups = self.roles.generate(prompts, training_sampling(self.config, step, number))
        with metrics.timer("reward"):
            return groups, self._start_scoring(rows, groups, step)

    def _start_loading(self) -> Pending[Batch]:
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
            _, scoring = self._round(step, number, metrics)
            with metrics.timer("reward"):
                rollouts = scoring()
            untied = [rollout for rollout in rollouts if not is_tied(rollout, settings.metric)]
            kept += untied
            fruitless = 0 if untied else fruitless + 1
            metrics.count("train/num_gen_batches", 1)
            metrics.count("train/discarded_groups", len(rollouts) - len(untied))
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
