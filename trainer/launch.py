"""One run from start to end: check, start the workers, train, export."""

import shutil

from conf.errors import Refusal, RunFailure
from conf.schema import Config
from trainer.checkpoints.huggingface import export
from trainer.checkpoints.resuming import find_start
from trainer.checkpoints.store import SavedStep
from trainer.data.loader import Loader
from trainer.job import check_job
from trainer.layout import check_parallel_sizes, fit_to_hardware
from trainer.roles import Roles
from trainer.run import Run
from trainer.tracking.console import Console
from trainer.tracking.run_folder import RunFolder
from workers.cluster.executors import open_executor
from workers.cluster.loopback import prepare_environment


def launch(config: Config) -> None:
    trainer = config.trainer
    if trainer.executor == "ray":
        prepare_environment(config.ray_kwargs.ray_init.address)
    job = check_job(config)
    start = find_start(job)
    folder = RunFolder(job, start)
    if folder.is_finished():
        print(f"This run already ended at step {job.total_steps}. The trained model is in {folder.final}")
        return
    with open_executor(trainer.executor, config.ray_kwargs.ray_init) as executor:
        fit_to_hardware(config, executor.devices_by_node(trainer.device), "The cluster")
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
    if last:  # The export needs no worker, so the devices are free by now.
        _export_final(last, folder, config)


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
