"""Starts the workers and trains. If a worker fails, it starts new ones and resumes from the last checkpoint."""

import gc
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from conf.errors import ConfigError, RunFailure
from trainer.checkpoints.integrity import check_exported_weights
from trainer.checkpoints.store import Checkpoint
from trainer.job import Job
from trainer.outputs.console import Console
from trainer.outputs.run_folder import RunFolder
from trainer.plan.choices import as_overrides
from trainer.roles.worker_groups import Roles
from trainer.run.fit import TrainingLoop
from trainer.run.step_logger import StepLogger
from trainer.step.protocol import Step
from trainer.tracking.trackers import Trackers
from trainer.watchdog.monitor import Watchdog
from trainer.watchdog.phases import SHUT_DOWN
from trainer.watchdog.signals import StopRequests
from workers.cluster.group import Executor
from workers.cluster.worker_process import WorkerError
from workers.rank import RankContext


@dataclass(frozen=True)
class Supervisor:
    """Makes up to `trainer.max_restarts` + 1 attempts at a run. Its fields are what outlives an attempt."""

    job: Job
    make_step: Callable[[Roles], Step]
    executor: Executor
    folder: RunFolder
    trackers: Trackers
    watchdog: Watchdog
    stop: StopRequests
    on_folder: Callable[[Path], None]

    def train_with_restarts(self, start: Checkpoint | None) -> Checkpoint | None:
        """Trains, and restarts from the last checkpoint after a worker fails.

        It returns the saved final weights, or None under `val_only`.
        """
        restarts, limit = 0, self.job.config.trainer.max_restarts
        while True:
            try:
                return self._attempt(start)
            except ConfigError as error:
                if restarts:
                    raise RunFailure(f"Cannot restart: {error}") from None
                raise
            except WorkerError as error:
                if self.stop.received or restarts == limit:
                    raise
                cause = str(error)
            restarts, self.stop.can_wait = restarts + 1, False
            gc.collect()  # With the inline executor, the old models hold their memory until they are collected.
            print(cause, file=sys.stderr)
            start = self.folder.rewind(cause.partition("\n")[0])
            print(f"Restart {restarts} of {limit}, from step {start.step if start else 0}.", file=sys.stderr)

    def _attempt(self, start: Checkpoint | None) -> Checkpoint | None:
        """Starts new workers, runs the training loop on them, and shuts them down."""
        job, config, folder, is_trained = self.job, self.job.config, self.folder, False
        try:
            with self.watchdog.monitor(self.executor) as monitored:
                roles = Roles(job, monitored)
                _check_start(job, roles, start)
                folder.open(config)
                self.on_folder(folder.path)
                roles.check_shared_file_system(folder.path / "manifest.json")
                folder.record_choices(roles.choices)
                if roles.choices:
                    print("\n  ".join(["Chosen by the free memory:", *as_overrides(roles.choices)]), flush=True)
                roles.start(on_start=folder.record_workers)
                folder.record_devices(roles.describe_devices())
                with Console(job, folder.path, start.step if start else 0) as console:
                    first_step = start.step + (not config.trainer.val_only) if start else 0
                    self.trackers.start(folder.path, folder.run_id, first_step, console.say)
                    logger = StepLogger(config.trainer, config.data, roles, folder, console, self.trackers)
                    loop = TrainingLoop(job, roles, self.make_step(roles), folder, logger, self.watchdog, self.stop)
                    last, is_trained = loop.fit(start), True
                self.watchdog.enter(SHUT_DOWN)
                folder.record_failed_fast_paths(roles.failed_fast_paths())
                roles.close()
        except WorkerError as error:
            if not is_trained:
                raise
            print(f"{error}\nThe work was done by then, and is not lost.", file=sys.stderr)
        return last


def _check_start(job: Job, roles: Roles, start: Checkpoint | None) -> None:
    """Refuses a damaged checkpoint or starting model. Each of the actor's ranks reads a share of the files."""

    def on_ranks(files: list[Path]) -> list[str | OSError]:
        return roles.ranks["actor"].scatter(RankContext.checksums, files)() if files else []

    if start:
        roles.check_shared_file_system(start.folder)
        start.check_tensors(on_ranks)
    builders = [model.builder for model in job.all_models.values()]
    # A model from the hub has been checked by its client, and may not be on the other nodes yet.
    stored = [builder.pretrained.weights for builder in builders if os.path.isdir(builder.config.path)]
    stored += [builder.adapters.stored for builder in builders if builder.adapters and builder.adapters.stored]
    check_exported_weights((file for weights in stored for file in weights.files), on_ranks)
