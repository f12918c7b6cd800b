"""One run from start to end: check, start the workers, train, export."""

import shutil
from collections.abc import Callable
from pathlib import Path

from conf.errors import Refusal, RunFailure
from conf.schema import Config
from trainer.checkpoints.huggingface import export
from trainer.checkpoints.resuming import find_start
from trainer.checkpoints.store import SavedStep
from trainer.data.loader import Loader
from trainer.job import Job, check_job
from trainer.placement import fit_to_cluster
from trainer.plan.layout_check import check_layout
from trainer.roles import Roles
from trainer.run import Run
from trainer.tracking.console import Console
from trainer.tracking.run_folder import RunFolder
from trainer.tracking.trackers import Trackers
from workers.cluster.executors import open_executor
from workers.cluster.loopback import prepare_environment


def launch(config: Config, in_sweep: bool = False, on_folder: Callable[[Path], None] = lambda _: None) -> None:
    """`on_folder` gets the run folder once what it holds is this run's."""
    if config.trainer.executor == "ray":
        prepare_environment(config.ray_kwargs.ray_init.address)
    job = check_job(config)
    start = find_start(job, in_sweep)
    with RunFolder(job, start) as folder, Trackers(config, in_sweep) as trackers:
        if folder.is_finished():
            on_folder(folder.path)
            print(f"This run already ended at step {job.total_steps}. The trained model is in {folder.final}")
        elif last := _train(job, start, folder, trackers, on_folder):
            _export_final(last, folder, config)  # It needs no worker, so the devices are free by now.


def _train(
    job: Job, start: SavedStep | None, folder: RunFolder, trackers: Trackers, on_folder: Callable[[Path], None]
) -> SavedStep | None:
    config = job.config
    with open_executor(config.trainer.executor, config.ray_kwargs.ray_init) as executor:
        knew_ranks = bool(config.trainer.n_gpus_per_node)
        fit_to_cluster(config, executor)
        if not knew_ranks:
            check_layout(config, job.models, job.longest_prompt)
        roles = Roles(job, executor)
        folder.open()
        on_folder(folder.path)
        roles.check_all_see(folder.path / "manifest.json")
        roles.start(on_start=folder.record_workers)
        folder.record_devices(roles.describe_devices())
        loader = Loader(job, roles.pools["actor"])
        with Console(job, folder.path, start.step if start else 0) as console:
            first_step = start.step + (not config.trainer.val_only) if start else 0
            trackers.start(folder.path, folder.run_id, first_step, console.say)
            last = Run(job, roles, loader, folder, console, trackers).run(start)
        roles.close()
    return last


def _export_final(last: SavedStep, folder: RunFolder, config: Config) -> None:
    try:
        export(last, folder.final, config.trainer.export_dtype, base=config.actor_rollout_ref.model.path)
    except (OSError, Refusal) as error:
        raise RunFailure(
            f"Cannot write {folder.final}: {error}. The weights are safe in {last.folder}; "
            "`python -m trainer.export` takes that folder."
        ) from None
    if last.folder == folder.unexported:
        shutil.rmtree(last.folder)
    print(f"The trained model is in {folder.final}")
