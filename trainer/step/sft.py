"""One step of supervised fine-tuning: load a batch of demonstrations, and update the actor on it."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainer.algorithms.schedule import learning_rate
from trainer.algorithms.supervised import SupervisedObjective
from trainer.checkpoints.store import Checkpoint
from trainer.data.rows import Row
from trainer.data.sampler import RowSampler
from trainer.episodes.demonstrations import Demonstration
from trainer.experience import Rollout, Sample, groups_of
from trainer.job import Job
from trainer.metrics.flops import FlopCount
from trainer.metrics.step import StepMetrics
from trainer.outputs.demonstration_dump import write_demonstrations
from trainer.outputs.progress import progress_bar
from trainer.roles.worker_groups import Roles
from trainer.step.nonfinite import NonFiniteGuard
from trainer.step.optimizer_step import OptimizerStep, loss_normalizer
from trainer.step.prompts import PromptPrefetcher
from trainer.step.validation import ValidationResult, Validator
from workers.batch import Prompt


class SFTStep:
    """The `Step` of `algorithm=sft`. A batch is one update."""

    def __init__(self, job: Job, roles: Roles) -> None:
        config, data = job.config, job.config.data
        self.job, self.roles, self.actor, self.sft = job, roles, config.actor_rollout_ref.actor, config.algorithm.sft
        sampler = RowSampler(
            len(job.train_rows), data.train_batch_size, data.shuffle, config.trainer.seed, self.sft.shuffle_block_size
        )
        self.batches = PromptPrefetcher(roles.loader, job.train_rows, sampler)
        self.guard = NonFiniteGuard(config.trainer.max_nonfinite_steps)
        self.optimizer_step = OptimizerStep("actor", roles.actor, FlopCount(job.models["actor"]), self.guard)
        self.validator = Validator.from_job(job, roles) if config.generates else None

    def run(self, step: int, metrics: StepMetrics) -> list[Rollout]:
        """Trains on one batch. Nothing is generated, so there are no rollouts to return."""
        config = self.job.config
        with metrics.timer("data"):
            batch = self.batches.draw(prefetch=step < self.job.total_steps)
            self.batches.start_preprocessing()
        metrics.count("training/epoch", self.batches.sampler.epoch)
        metrics.count("data/skipped_rows", config.data.train_batch_size - len(batch))
        rollouts, demonstrations = _grouped((row, prompt) for _, row, prompt in batch)
        write_demonstrations(config.trainer.rollout_data_dir, step, demonstrations, self.job.encoder)
        if not rollouts:  # Every row was bad.
            return []
        weights = [item.weights for group in demonstrations for item in group if item.weights is not None]
        normalizer = loss_normalizer(rollouts, self.actor.loss_scale_factor or config.data.max_response_length)
        objective = SupervisedObjective(weights, normalizer, self.actor.loss_agg_mode, self.sft.use_dft_loss)
        lr = learning_rate(self.actor.optim, step, self.job.total_steps)
        with metrics.timer("update_actor"):
            result = self.optimizer_step(rollouts, objective, lr, metrics)
        tokens = sum(len(item) + len(item.response) for group in demonstrations for item in group)
        metrics.count("perf/total_num_tokens", tokens)
        own = {"lr": lr, "global_tokens": tokens, "loss_tokens": normalizer.tokens}
        metrics.add_all({name: result.metrics[name] for name in ("loss", "grad_norm")} | own, prefix="train/")
        return []

    def check_health(self, step: int) -> None:
        self.guard.check(step)

    def validate(self, step: int, metrics: StepMetrics) -> ValidationResult:
        """Adds `val/loss`, the mean over all tokens with loss. If a reward is set, the model also answers the rows."""
        loss, tokens = 0.0, 0
        for rollouts, demonstrations in self._validation_batches():
            outputs = self.roles.actor.infer(groups_of(rollouts)).outputs if rollouts else []
            for item, (log_probs, _) in zip((item for group in demonstrations for item in group), outputs, strict=True):
                loss -= float(np.sum(log_probs * item.weights, dtype=np.float64))
                tokens += item.response.sampled_tokens
        if tokens:
            metrics.add("val/loss", loss / tokens)
        if not self.validator:
            return ValidationResult([], [])
        return self.validator.validate(step, metrics)

    def state_dict(self) -> dict[str, Any]:
        return {"data_position": self.batches.sampler.position(), "nonfinite_steps": self.guard.bad_steps}

    def save(self, folder: Path, step: int) -> None:
        """Writes nothing, since `state_dict` holds all the state."""

    def load(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.description["loop"]
        self.batches.sampler.seek(*state["data_position"])
        self.guard.bad_steps = state["nonfinite_steps"]

    def _validation_batches(self) -> Iterator[tuple[list[Rollout], list[list[Demonstration]]]]:
        """Yields the validation rows in groups. Each batch is preprocessed during the one before."""
        rows, data = self.job.val_rows, self.job.config.data
        size, positions = data.val_batch_size or data.train_batch_size, range(len(rows))
        futures = (self.roles.loader.submit(rows, positions[start : start + size]) for start in positions[::size])
        future = next(futures, None)
        with progress_bar("Validating", len(rows), "row") as bar:
            while future:
                batch = future.result()
                if future := next(futures, None):
                    future.start_preprocessing()
                yield _grouped(zip(*batch, strict=True))
                bar.update(len(batch[0]))


def _grouped(batch: Iterable[tuple[Row, Prompt]]) -> tuple[list[Rollout], list[list[Demonstration]]]:
    """Makes one group of the rows that have the same prompt and images. Returns the groups, and each one's members."""
    groups: dict[object, tuple[Rollout, list[Demonstration]]] = {}
    for row, item in batch:
        assert isinstance(item, Demonstration)
        if len(item.response):
            key = item.token_ids.numpy().tobytes(), *((image.key, image.time_step) for image in item.images)
            rollout, members = groups.setdefault(key, (Rollout(row, item.prompt, []), []))
            rollout.samples.append(Sample(item.response))
            members.append(item)
    return [rollout for rollout, _ in groups.values()], [members for _, members in groups.values()]
