"""Starts the workers and trains; when one of them fails, starts new ones and goes on from the last checkpoint."""

import gc
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from conf.errors import ConfigError, RunFailure
from trainer.checkpoints.store import Checkpoint
from trainer.job import Job
from trainer.layout.placement import fit_to_cluster
from trainer.outputs.console import Console
from trainer.outputs.run_folder import RunFolder
from trainer.plan.layout_check import check_layout
from trainer.roles.data_loader import DataLoader
from trainer.roles.worker_groups import Roles
from trainer.run.fit import Run
from trainer.step.log_prob_check import Agreement
from trainer.tracking.trackers import Trackers
from trainer.watchdog.monitor import Watchdog
from trainer.watchdog.phases import SHUT_DOWN
from trainer.watchdog.signals import StopRequests
from workers.cluster.executors import open_executor
from workers.cluster.group import Executor
from workers.cluster.worker_process import WorkerError


@dataclass
class Training:
    job: Job
    folder: RunFolder
    trackers: Trackers
    watchdog: Watchdog
    stop: StopRequests
    on_folder: Callable[[Path], None]
    _agreement: Agreement | None = None  # Of the attempt before.

    def run(self, start: Checkpoint | None) -> Checkpoint | None:
        """The last step's weights, unless it only validates."""
        config, limit = self.job.config, self.job.config.trainer.max_restarts
        with open_executor(config.trainer.executor, config.ray_kwargs.ray_init) as executor:
            knew_ranks = bool(config.trainer.n_gpus_per_node)
            fit_to_cluster(config, executor)
            if not knew_ranks:
                check_layout(config, self.job.models, self.job.prompts)
            restarts = 0
            while True:
                try:
                    return self._attempt(executor, start)
                except ConfigError as refusal:
                    if restarts:
                        raise RunFailure(f"Cannot restart: {refusal}") from None
                    raise
                except WorkerError as error:
                    if self.stop.received or restarts == limit:
                        raise
                    cause = str(error)
                restarts, self.stop.can_wait = restarts + 1, False
                gc.collect()  # Inline, the old models hold their memory until then.
                print(cause, file=sys.stderr)
                start = self.folder.rewind(cause.partition("\n")[0])
                print(f"Restart {restarts} of {limit}, from step {start.step if start else 0}.", file=sys.stderr)

    def _attempt(self, executor: Executor, start: Checkpoint | None) -> Checkpoint | None:
        job, folder, is_trained = self.job, self.folder, False
        try:
            with self.watchdog.over(executor) as crew:
                roles = Roles(job, crew)
                folder.open()
                self.on_folder(folder.path)
                roles.check_all_see(folder.path / "manifest.json")
                roles.start(on_start=folder.record_workers)
                folder.record_devices(roles.describe_devices())
                loader = DataLoader(job, roles.pools["actor"])
                with Console(job, folder.path, start.step if start else 0) as console:
                    first_step = start.step + (not job.config.trainer.val_only) if start else 0
                    self.trackers.start(folder.path, folder.run_id, first_step, console.say)
                    run = Run(job, roles, loader, folder, console, self.trackers, self.watchdog, self.stop)
                    if self._agreement:  # A gap that the run would only have warned of must not end it now.
                        run.loop.agreement.alarm = self._agreement.alarm
                    self._agreement = run.loop.agreement
                    last, is_trained = run.run(start), True
                self.watchdog.enter(SHUT_DOWN)
                roles.close()
        except WorkerError as error:
            if not is_trained:
                raise
            print(f"{error}\nThe work was done by then, and is not lost.", file=sys.stderr)
        return last
