"""The training loop: steps, with validation, logging and checkpoints between them."""

import contextlib
import logging
from dataclasses import asdict

from trainer.checkpoints.store import Checkpoint
from trainer.experience import Rollout
from trainer.job import Job
from trainer.metrics.step import StepMetrics
from trainer.outputs.archive import SAMPLES, TRACES, VALIDATION
from trainer.outputs.run_folder import RunFolder
from trainer.outputs.samples import groups_for_report
from trainer.roles.worker_groups import Roles
from trainer.run.saving import CheckpointSaver
from trainer.run.step_logger import StepLogger
from trainer.step.protocol import Step
from trainer.watchdog.monitor import Watchdog
from trainer.watchdog.phases import BY_TIMER
from trainer.watchdog.signals import Stopped, StopRequests

log = logging.getLogger(__name__)


class TrainingLoop:
    """Runs an algorithm's steps on workers that have started, from the beginning or from a checkpoint."""

    def __init__(
        self,
        job: Job,
        roles: Roles,
        algorithm: Step,
        folder: RunFolder,
        logger: StepLogger,
        watchdog: Watchdog,
        stop: StopRequests,
    ) -> None:
        self.config, self.data = job.config.trainer, job.config.data
        self.total_steps = job.total_steps
        self.has_val_rows = len(job.val_rows) > 0
        self.profiled_steps = job.config.global_profiler.steps or []
        self.roles = roles
        self.algorithm = algorithm
        self.folder = folder
        self.logger = logger
        self.watchdog = watchdog
        self.stop = stop
        self.saver = CheckpointSaver(job, roles, algorithm, folder)

    def fit(self, start: Checkpoint | None) -> Checkpoint | None:
        """Trains up to the last step, and returns the saved final weights. Under `val_only` it returns None."""
        done, last = start.step if start else 0, start
        if start:
            self.logger.console.say(f"Resuming from {start.folder}")
            self.roles.load(start.folder)
        self.watchdog.enter(None)
        if (self.config.val_only or (self.config.val_before_train and not start)) and self.has_val_rows:
            metrics = StepMetrics(done)
            validated = self._validate(done, metrics)
            self.stop.can_wait = True
            self.logger.log(metrics, trained=None, validated=validated)
        if self.config.val_only:
            return None
        if start:
            self.algorithm.load(start)
        if missed := [step for step in self.profiled_steps if not done < step <= self.total_steps]:
            log.warning("global_profiler.steps names %s, which this run does not take.", missed)
        self.stop.can_wait = True
        for step in range(done + 1, self.total_steps + 1):
            self.watchdog.enter(None, step)
            last = self._step(step)
            if self.stop.received:
                last = last or self.saver.commit(self.saver.write_staging(step), step)
                raise Stopped(self.stop.received, f"Step {step} is saved in {last.folder}. {self._how_to_resume(last)}")
        return last or self.saver.save_final_weights()

    def _step(self, step: int) -> Checkpoint | None:
        """Runs one step with whatever is due after it, and returns its checkpoint if one was saved."""

        def on_phase(phase: str) -> None:
            self.logger.console.show_phase(phase)
            self.watchdog.enter(BY_TIMER.get(phase), step)

        metrics = StepMetrics(step, on_phase, self.logger.console.show_groups)

        def is_due(frequency: int) -> bool:
            return frequency > 0 and (step % frequency == 0 or step == self.total_steps)

        self.roles.enter_step(step)
        # Any earlier, this call would wait for an engine that generates a step ahead.
        self.folder.record_failed_fast_paths(self.roles.failed_fast_paths())
        traces = self.folder.path / TRACES / str(step)
        profiling = self.roles.profiling(traces) if step in self.profiled_steps else contextlib.nullcontext()
        with profiling, metrics.timer("step"):
            trained = self.algorithm.run(step, metrics)
        if groups := groups_for_report(trained, step, self.total_steps, self.data, self.folder.last_step_in(SAMPLES)):
            self.folder.write_rows(SAMPLES, step, groups)
        validates = is_due(self.config.test_freq) or (self.config.val_before_train and step == self.total_steps)
        validated = self._validate(step, metrics) if validates and self.has_val_rows else None
        staging = None
        if is_due(self.config.save_freq):
            with metrics.timer("save_checkpoint"):
                staging = self.saver.write_staging(step)
        # The metrics are written before the checkpoint is committed, so that a resumed run never lacks a step's.
        self.logger.log(metrics, trained if is_due(self.config.log_freq) else None, validated)
        self.algorithm.check_health(step)
        return self.saver.commit(staging, step) if staging else None

    def _validate(self, step: int, metrics: StepMetrics) -> list[Rollout]:
        with metrics.timer("testing"):
            result = self.algorithm.validate(step, metrics)
        if result.rows:
            self.folder.write_rows(VALIDATION, step, map(asdict, result.rows))
        return result.logged_rollouts

    def _how_to_resume(self, checkpoint: Checkpoint) -> str:
        if self.config.resume_mode == "auto":
            return "To resume, run the same command again."
        return f"To resume, add trainer.resume_mode=resume_path trainer.resume_from_path={checkpoint.folder}"
