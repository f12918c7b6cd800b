"""Validation: generates responses to the validation rows, and scores them."""

import itertools
import logging
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from tqdm import tqdm

from trainer.data.dataset import Dataset
from trainer.data.rows import Row
from trainer.experience import Rollout, samples_of
from trainer.job import Job
from trainer.metrics.episodes import min_mean_max
from trainer.metrics.step import StepMetrics
from trainer.metrics.validation import RowResult, shuffled_image_metrics, validation_metrics
from trainer.outputs.dumps import RolloutDump
from trainer.outputs.progress import progress_bar
from trainer.roles.data_loader import BatchFuture
from trainer.roles.generation import OnProgress
from trainer.roles.worker_groups import Roles
from trainer.step.episode_failures import EpisodeFailures
from trainer.step.sampling_params import validation_sampling
from workers.rollout.engine import SamplingParams

log = logging.getLogger(__name__)


class ValidationResult(NamedTuple):
    rows: list[RowResult]
    logged_rollouts: list[Rollout]  # Those that the trackers show: the same rows each time, spread over the sets.


@dataclass(frozen=True)
class Validator:
    """Evaluates the actor's current weights on the validation rows, one batch at a time."""

    roles: Roles
    rows: Dataset
    sampling: SamplingParams
    batch_size: int
    dump: RolloutDump
    logged_count: int
    shuffles_images: bool
    failures: EpisodeFailures

    @classmethod
    def from_job(cls, job: Job, roles: Roles) -> Self:
        config, trainer = job.config, job.config.trainer
        with_log_probs = config.actor_rollout_ref.rollout.calculate_log_probs
        batch_size = config.data.val_batch_size or config.data.train_batch_size
        return cls(
            roles,
            job.val_rows,
            validation_sampling(config),
            batch_size,
            dump=RolloutDump(trainer.validation_data_dir, job.encoder, with_log_probs),
            logged_count=trainer.log_val_generations,
            shuffles_images=trainer.val_shuffled_images,
            failures=EpisodeFailures(min(batch_size, len(job.val_rows))),
        )

    def validate(self, step: int, metrics: StepMetrics) -> ValidationResult:
        """Scores every row, and adds the `val-core/` and `val-aux/` metrics."""
        logged_indices = {number * len(self.rows) // self.logged_count for number in range(self.logged_count)}
        results: list[RowResult] = []
        logged: list[Rollout] = []
        turns: list[int] = []
        for rollouts in self._scored_batches(step, range(len(self.rows))):
            self.dump.write(step, rollouts, first_group=len(results))
            logged += [rollout for index, rollout in enumerate(rollouts, len(results)) if index in logged_indices]
            results += map(RowResult.from_rollout, rollouts)
            turns += (sample.response.num_turns for sample in samples_of(rollouts))
            metrics.count_all(self.failures.check(rollouts))
        metrics.add_all(validation_metrics(results))
        if self.roles.environments and turns:
            metrics.add_all(min_mean_max("val-aux/num_turns", turns))
        if left_out := sum(result.left_out for result in results):
            log.warning(
                "Validation at step %d leaves out %d of %d responses, on which a reward or an environment failed. "
                "Its means are over the others and may be too high; the metrics that end in left_out_as_zero count "
                "them as 0.",
                *(step, left_out, len(results) * self.sampling.n),
            )
        if self.shuffles_images:
            images_from = self._shuffle_images({result.where for result in results})
            batches = self._scored_batches(step, sorted(images_from), images_from)
            shuffled = [RowResult.from_rollout(rollout) for rollouts in batches for rollout in rollouts]
            metrics.add_all(shuffled_image_metrics(results, shuffled))
        metrics.count_all(self.roles.reward.aggregator.take_counts())
        metrics.add_all(self.roles.reward.aggregator.take_shares())
        return ValidationResult(results, logged)

    def _shuffle_images(self, validated: set[str]) -> dict[int, int]:
        """Maps each validated row to another of its set, whose images it is given. The map is the same at each step."""
        alike = defaultdict(list)
        for position in range(len(self.rows)):
            if self.rows.where(position) in validated and ((row := self.rows[position]).images or row.videos):
                alike[row.set_name, bool(row.images), bool(row.videos)].append(position)
        images_from: dict[int, int] = {}
        for positions in alike.values():
            if len(positions) > 1:
                random.Random(0).shuffle(positions)
                images_from |= zip(positions, positions[1:] + positions[:1], strict=True)
        if not images_from:
            log.warning(
                "trainer.val_shuffled_images has nothing to shuffle: no validation set has two rows with pictures."
            )
        return images_from

    def _scored_batches(
        self, step: int, positions: Sequence[int], images_from: dict[int, int] | None = None
    ) -> Iterator[list[Rollout]]:
        """Yields the scored rollouts of the rows at `positions`. Each batch is preprocessed during the one before."""
        roles, size, sampling = self.roles, self.batch_size, replace(self.sampling, step=step)
        starts = range(0, len(positions), size)
        futures = (roles.loader.submit(self.rows, positions[start : start + size], images_from) for start in starts)
        future = next(futures, None)
        with progress_bar("Validating", len(positions), "row") as bar:
            while future:
                rows, prompts = future.result()
                shown = self._with_other_images(future, images_from) if images_from and roles.environments else rows
                if future := next(futures, None):
                    future.start_preprocessing()
                roles.rollout.sync_weights()
                scoring = roles.reward.start(rows, step)
                groups = roles.rollout.submit(prompts, sampling, scoring.add, shown).wait(_counting_on(bar))
                rollouts = list(map(Rollout.from_group, rows, groups))
                scoring.submit(rollouts)()
                yield rollouts

    def _with_other_images(self, batch: BatchFuture, images_from: dict[int, int]) -> list[Row]:
        """Returns the batch's rows with the images that their prompts got, so that no tool shows the right ones."""
        positions = dict(zip(batch.locations, batch.positions, strict=True))
        rows = batch.result()[0]
        donors = (itertools.cycle(self.rows[images_from[positions[row.where]]].images) for row in rows)
        return [
            replace(row, images=list(itertools.islice(own, len(row.images))))
            for row, own in zip(rows, donors, strict=True)
        ]


def _counting_on(bar: tqdm) -> OnProgress:
    """Returns a function that adds a batch's finished groups to what the bar has counted so far."""
    before = bar.n
    return lambda done, _: bar.update(before + done - bar.n)
