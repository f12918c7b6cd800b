"""A run's steps, with the validation, metrics and checkpoints between them."""

import contextlib
import logging
from dataclasses import asdict, replace
from pathlib import Path

from trainer.checkpoints.store import Checkpoint, commit
from trainer.experience import Rollout
from trainer.job import Job
from trainer.metrics.step import StepMetrics
from trainer.metrics.throughput import Speed
from trainer.outputs.archive import SAMPLES, TRACES, VALIDATION
from trainer.outputs.console import Console
from trainer.outputs.run_folder import RunFolder
from trainer.outputs.samples import groups_for_report, pick_samples
from trainer.roles.data_loader import DataLoader
from trainer.roles.worker_groups import Roles
from trainer.run import saving
from trainer.run.validation import shuffled_image_metrics, validate, validate_with_shuffled_images, validation_metrics
from trainer.step.ppo import Loop
from trainer.tracking.messages import STEP, Entry
from trainer.tracking.trackers import Trackers
from trainer.watchdog.monitor import Watchdog
from trainer.watchdog.signals import Stopped, StopRequests

log = logging.getLogger(__name__)

_OF_VALIDATION = (STEP, "val-", "timing_s/testing")


class Run:
    def __init__(
        self,
        job: Job,
        roles: Roles,
        loader: DataLoader,
        folder: RunFolder,
        console: Console,
        trackers: Trackers,
        watchdog: Watchdog,
        stop: StopRequests,
    ) -> None:
        self.job = job
        self.trainer = job.config.trainer
        self.roles = roles
        self.loader = loader
        self.folder = folder
        self.console = console
        self.trackers = trackers
        self.watchdog = watchdog
        self.stop = stop
        self.loop = Loop(job, roles, loader)
        self.speed = Speed(roles)
        self.traced_steps = job.config.global_profiler.steps or []

    def run(self, start: Checkpoint | None) -> Checkpoint | None:
        """The last step's weights, unless it only validates."""
        done, last = start.step if start else 0, start
        if start:
            self.console.say(f"Resuming from {start.folder}")
            for role, group in self.roles.trained.items():
                group.load(start.folder / role)
        self.watchdog.enter(None)
        if (self.trainer.val_only or (self.trainer.val_before_train and not start)) and len(self.job.val_rows):
            metrics = StepMetrics(done)
            validated = self._validate(done, metrics)
            self.stop.can_wait = True
            self._track(self._report(metrics), trained=None, validated=validated)
        if self.trainer.val_only:
            return None
        if start:
            self.loop.restore(start.description["loop"])
            self.loop.collector.load_ahead(start.folder, done + 1)
        if missed := [step for step in self.traced_steps if not done < step <= self.job.total_steps]:
            log.warning("global_profiler.steps names %s, which this run does not take.", missed)
        self.stop.can_wait = True
        for step in range(done + 1, self.job.total_steps + 1):
            self.watchdog.enter(None, step)
            last = self._step(step)
            if self.stop.received:
                last = last or self._publish(self._write_draft(step), step)
                raise Stopped(self.stop.received, f"Step {step} is saved in {last.folder}. {self._how_to_go_on(last)}")
        return last or self._save_weights()

    def _step(self, step: int) -> Checkpoint | None:
        metrics, is_last = StepMetrics(step), step == self.job.total_steps

        def is_due(frequency: int) -> bool:
            return frequency > 0 and (step % frequency == 0 or is_last)

        self.roles.enter_step(step)
        traces = self.folder.path / TRACES / str(step)
        tracing = self.roles.tracing(traces) if step in self.traced_steps else contextlib.nullcontext()
        with tracing, metrics.timer("step"):
            trained = self.loop.run_step(step, metrics)
        if groups := groups_for_report(trained, step, self.job):
            self.folder.write_rows(SAMPLES, step, groups)
        validated = None
        if is_due(self.trainer.test_freq) and len(self.job.val_rows):
            validated = self._validate(step, metrics)
        draft = None
        if is_due(self.trainer.save_freq):
            with metrics.timer("save_checkpoint"):
                draft = self._write_draft(step)
        # The step's line comes before its checkpoint, so that a resumed run never lacks one.
        self._track(self._report(metrics), trained if is_due(self.trainer.log_freq) else None, validated)
        self.loop.health.check(step)
        return self._publish(draft, step) if draft else None

    def _write_draft(self, step: int) -> Path:
        draft = saving.write_models(self.job, self.roles, self.folder.path, resumable=True)
        self.loop.collector.save_ahead(draft, step + 1)
        return draft

    def _how_to_go_on(self, saved: Checkpoint) -> str:
        if self.trainer.resume_mode == "auto":
            return "To resume, run the same command again."
        return f"To resume, add trainer.resume_mode=resume_path trainer.resume_from_path={saved.folder}"

    def _publish(self, draft: Path, step: int) -> Checkpoint:
        keep = self.trainer.max_actor_ckpt_to_keep
        keep = keep and max(keep, self.trainer.max_critic_ckpt_to_keep or 0)
        return commit(saving.finish(draft, self.job, step, self.loop.state(), self.folder.earlier_settings), keep)

    def _save_weights(self) -> Checkpoint:
        draft = saving.write_models(self.job, self.roles, self.folder.path, resumable=False)
        saved = saving.finish(draft, self.job, self.job.total_steps, None, self.folder.earlier_settings)
        return replace(saved, folder=draft.rename(self.folder.unexported))

    def _validate(self, step: int, metrics: StepMetrics) -> list[Rollout]:
        with metrics.timer("testing"):
            results, shown = validate(self.job, self.roles, self.loader, step)
            scores = validation_metrics(results)
            if self.trainer.val_shuffled_images:
                shuffled = validate_with_shuffled_images(self.job, self.roles, self.loader, step, results)
                scores |= shuffled_image_metrics(results, shuffled)
        self.folder.write_rows(VALIDATION, step, map(asdict, results))
        for name, value in scores.items():
            metrics.add(name, value)
        return shown

    def _report(self, metrics: StepMetrics) -> dict[str, float]:
        for name, count in self.roles.tally.take_counts().items():
            metrics.count(name, count)
        metrics.add_all("actor/perf", self.roles.take_memory_peaks())
        record = metrics.as_record()
        record |= self.speed.rates(record)
        self.folder.append_metrics(record)
        self.console.show(record)
        return record

    def _track(self, record: dict[str, float], trained: list[Rollout] | None, validated: list[Rollout] | None) -> None:
        """None stands for a part that trackers do not get at this step."""
        if not self.trackers.relays or (trained is None and validated is None):
            return
        if trained is None:
            record = {name: value for name, value in record.items() if name.startswith(_OF_VALIDATION)}
        data = self.job.config.data
        samples = {
            "train": pick_samples(trained or [], self.trainer.log_train_generations, data),
            "val": pick_samples(validated or [], self.trainer.log_val_generations, data),
        }
        self.trackers.log(Entry(int(record[STEP]), record, {split: own for split, own in samples.items() if own}))
