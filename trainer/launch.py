"""One run from start to end: check, start the workers, train, export."""

import shutil

from conf.errors import Refusal, RunFailure
from conf.schema import Config
from trainer.checkpoints.huggingface import export
from trainer.checkpoints.resuming import find_start
from trainer.checkpoints.store import SavedStep
from trainer.data.loader import Loader
from trainer.job import Job, check_job
from trainer.layout import check_parallel_sizes
from trainer.placement import fit_to_cluster
from trainer.roles import Roles
from trainer.run import Run
from trainer.tracking.console import Console
from trainer.tracking.run_folder import RunFolder
from workers.cluster.executors import open_executor
from workers.cluster.loopback import prepare_environment


def launch(config: Config, in_sweep: bool = False) -> None:
    if config.trainer.executor == "ray":
        prepare_environment(config.ray_kwargs.ray_init.address)
    job = check_job(config)
    start = find_start(job, in_sweep)
    with RunFolder(job, start) as folder:
        if folder.is_finished():
            print(f"This run already ended at step {job.total_steps}. The trained model is in {folder.final}")
        elif last := _train(job, start, folder):  # The export needs no worker, so the devices are free by now.
            _export_final(last, folder, config)


def _train(job: Job, start: SavedStep | None, folder: RunFolder) -> SavedStep | None:
    config = job.config
    with open_executor(config.trainer.executor, config.ray_kwargs.ray_init) as executor:
        fit_to_cluster(config, executor)
        check_parallel_sizes(config, job.models)
        roles = Roles(job, executor)
        folder.open()
        roles.check_all_see(folder.path / "manifest.json")
        roles.start(on_start=folder.record_workers)
        folder.record_devices(roles.describe_devices())
        with (
            Console(job, folder.path, start.step if start else 0) as console,
            Loader(job.encoder, config.data, executor) as loader,
        ):
            last = Run(job, roles, loader, folder, console).run(start)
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
