"""One run from start to end: check, start the workers, train, export, report."""

import contextlib
import logging
import shutil
from collections.abc import Callable
from pathlib import Path

from conf.errors import ConfigError, RunFailure
from conf.schema import Config
from trainer.checkpoints.huggingface import export
from trainer.checkpoints.resuming import find_start
from trainer.checkpoints.store import Checkpoint
from trainer.outputs.archive import METRICS
from trainer.outputs.run_folder import RunFolder
from trainer.plan.check import check_job
from trainer.report.page import write_report
from trainer.run.restarts import Training
from trainer.tracking.trackers import Trackers
from trainer.watchdog.monitor import Watchdog
from trainer.watchdog.phases import EXPORT
from trainer.watchdog.signals import StopRequests
from workers.cluster.loopback import prepare_environment

log = logging.getLogger(__name__)


def launch(config: Config, in_sweep: bool = False, on_folder: Callable[[Path], None] = lambda _: None) -> None:
    """`on_folder` gets the run folder once what it holds is this run's."""
    if config.trainer.executor == "ray":
        prepare_environment(config.ray_kwargs.ray_init.address)
    with contextlib.ExitStack() as stack:
        with Watchdog(config.trainer):
            job = check_job(config)
        start = find_start(job, in_sweep)
        stop = stack.enter_context(StopRequests())
        folder, trackers = stack.enter_context(RunFolder(job, start)), stack.enter_context(Trackers(config, in_sweep))
        if folder.is_finished():
            on_folder(folder.path)
            print(f"This run already ended at step {job.total_steps}. The trained model is in {folder.final}")
            return
        stack.callback(_report, folder)
        with Watchdog(config.trainer, folder.path) as watchdog:
            if last := Training(job, folder, trackers, watchdog, stop, on_folder).run(start):
                watchdog.enter(EXPORT)
                _export_final(last, folder, config)  # It needs no worker, so the devices are free by now.


def _report(folder: RunFolder) -> None:
    """Also of a run that failed or was stopped, whose own error must not be lost."""
    if folder.is_open and (folder.path / METRICS).is_file():
        try:
            print(f"The report is in {write_report(folder.path)}")
        except (OSError, ConfigError) as error:
            log.warning("Cannot write the report: %s. `python -m trainer.report` takes the run folder.", error)


def _export_final(last: Checkpoint, folder: RunFolder, config: Config) -> None:
    try:
        export(last, folder.final, config.trainer.export_dtype, base=config.actor_rollout_ref.model.path)
    except (OSError, ConfigError) as error:
        raise RunFailure(
            f"Cannot write {folder.final}: {error}. The weights are safe in {last.folder}; "
            "`python -m trainer.export` takes that folder."
        ) from None
    if last.folder == folder.unexported:
        shutil.rmtree(last.folder)
    print(f"The trained model is in {folder.final}")
