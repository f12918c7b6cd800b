"""One run from start to end: check the job, take the run folder and the cluster, train, export, report."""

import contextlib
import functools
import logging
import shutil
from collections.abc import Callable
from pathlib import Path

from conf.commands import command
from conf.errors import ConfigError, RunFailure
from conf.generate_settings import refuse_generation_keys
from conf.schema import Config
from trainer.checkpoints.huggingface import check_export, export
from trainer.checkpoints.inputs import input_fingerprints
from trainer.checkpoints.resuming import find_start
from trainer.checkpoints.store import Checkpoint
from trainer.job import Job
from trainer.outputs.archive import METRICS
from trainer.outputs.run_folder import RunFolder
from trainer.plan.check import check_job, fit_job_to_cluster
from trainer.report.page import write_report
from trainer.roles.worker_groups import Roles
from trainer.run.restarts import Supervisor
from trainer.step.log_prob_check import LogProbCheck
from trainer.step.ppo import PPOStep
from trainer.step.protocol import Step
from trainer.step.reply_distillation import ReplyDistillationStep
from trainer.step.sft import SFTStep
from trainer.tracking.trackers import Trackers
from trainer.watchdog.monitor import Watchdog
from trainer.watchdog.phases import EXPORT
from trainer.watchdog.signals import StopRequests
from workers.cluster.executors import open_executor
from workers.cluster.loopback import prepare_environment
from workers.liveness.leftovers import recording_run

log = logging.getLogger(__name__)


def launch(config: Config, in_sweep: bool = False, on_folder: Callable[[Path], None] = lambda _: None) -> None:
    """Runs one job. `on_folder` is called with the run folder once its contents belong to this run."""
    refuse_generation_keys(config)
    if config.trainer.executor == "ray":
        prepare_environment(config.ray_kwargs.ray_init.address)
    with contextlib.ExitStack() as stack:
        stack.enter_context(recording_run(Path(config.trainer.default_local_dir)))
        with Watchdog(config.trainer):
            job = check_job(config)
        inputs = input_fingerprints(job)
        start = find_start(job, inputs, in_sweep)
        stop = stack.enter_context(StopRequests())
        folder = stack.enter_context(RunFolder(job, inputs, start))
        job = folder.job  # A validation of a trained run has its own output folders.
        if start and folder.is_finished():
            _check_finished(start, folder)
            on_folder(folder.path)
            print(f"This run already ended at step {job.total_steps}. The trained model is in {folder.final}")
            return
        trackers_context = stack.enter_context(contextlib.ExitStack())  # The report does not wait for their uploads.
        stack.callback(lambda: _write_report(folder) if folder.is_open else None)
        with Watchdog(config.trainer, folder.path) as watchdog:
            with open_executor(config.trainer.executor, config.ray_kwargs.ray_init) as executor:
                job = fit_job_to_cluster(job, executor)
                trackers = trackers_context.enter_context(Trackers(job.config, in_sweep))
                supervisor = Supervisor(job, _step_maker(job), executor, folder, trackers, watchdog, stop, on_folder)
                last = supervisor.train_with_restarts(start)
            if last:
                watchdog.enter(EXPORT)
                _export_final(last, folder, config)  # It needs no worker, so the devices are free by now.


def _step_maker(job: Job) -> Callable[[Roles], Step]:
    if job.config.algorithm.sft.enable:
        return functools.partial(SFTStep, job)
    kind = ReplyDistillationStep if job.config.distills_on_replies else PPOStep
    return functools.partial(kind, job, log_prob_check=LogProbCheck.from_config(job.config))


def _check_finished(last: Checkpoint, folder: RunFolder) -> None:
    """Refuses a finished run whose results are damaged, and does what is left if it was killed at its very end."""
    last.check_tensors()
    try:
        check_export(folder.final, folder.job.config.actor_rollout_ref.model.family)
    except ConfigError as error:
        raise ConfigError(
            f"{folder.final} is not whole: {error} The newest whole checkpoint is {last.folder}. "
            f"Move {folder.final.name}/ away and run the same command, which exports it again."
        ) from None
    with contextlib.suppress(OSError):  # A finished run's folder may be read-only.
        folder.mend()
    if not (folder.path / "report.html").exists():
        _write_report(folder)


def _write_report(folder: RunFolder) -> None:
    """Writes the report, also for a run that failed or was stopped. It only warns, so the run's own error is kept."""
    if (folder.path / METRICS).is_file():
        try:
            print(f"The report is in {write_report(folder.path)}")
        except (OSError, ConfigError) as error:
            log.warning("Cannot write the report: %s. `%s` takes the run folder.", error, command("report"))


def _export_final(last: Checkpoint, folder: RunFolder, config: Config) -> None:
    model = config.actor_rollout_ref.model
    try:
        export(last, folder.final, config.trainer.export_dtype, model.path, model.family)
    except (OSError, ConfigError) as error:
        raise RunFailure(
            f"Cannot write {folder.final}: {error}. The weights are safe in {last.folder}; "
            f"`{command('export')}` takes that folder."
        ) from None
    if last.folder == folder.unexported:
        shutil.rmtree(last.folder)
    print(f"The trained model is in {folder.final}")
