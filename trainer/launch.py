"""One run from start to end: check, start the workers, train, export."""

from dataclasses import asdict

from conf.schema import Config
from trainer.data.loader import Loader
from trainer.job import Job, check_job
from trainer.loop import Loop
from trainer.roles import Roles
from trainer.tracking.console import Console
from trainer.tracking.metrics import StepMetrics
from trainer.tracking.run_folder import RunFolder
from trainer.validation import validate, validation_metrics
from workers.cluster.executors import open_executor
from workers.cluster.loopback import prepare_environment


def launch(config: Config) -> None:
    if config.trainer.executor == "ray":
        prepare_environment(config.ray_kwargs.ray_init.address)
    job = check_job(config)
    folder = RunFolder(job)
    with open_executor(config.trainer.executor, config.ray_kwargs.ray_init) as executor:
        roles = Roles(job, executor, on_start=folder.record_workers)
        folder.record_devices(roles.describe_devices())
        with Console(job) as console, Loader(job.encoder, config.data, executor) as loader:
            _run_steps(job, roles, loader, folder, console)
            if not config.trainer.val_only:
                with folder.writing_final() as draft:
                    roles.save_actor(draft)
                    job.processor.save_pretrained(draft)
                console.say(f"The trained model is in {folder.final}")


def _run_steps(job: Job, roles: Roles, loader: Loader, folder: RunFolder, console: Console) -> None:
    """Step 0 is the validation before training."""
    trainer, loop = job.config.trainer, Loop(job, roles, loader)
    for step in range(job.total_steps + 1):
        metrics = StepMetrics(step)
        if step == 0:
            validating = trainer.val_before_train or trainer.val_only
        else:
            with metrics.timer("step"):
                loop.run_step(step, metrics)
            validating = trainer.test_freq > 0 and (step % trainer.test_freq == 0 or step == job.total_steps)
        if validating and len(job.val_rows):
            with metrics.timer("testing"):
                results = validate(job, roles, loader, step)
            folder.write_validation(step, [asdict(result) for result in results])
            for name, value in validation_metrics(results).items():
                metrics.add(name, value)
        elif step == 0:
            continue
        for name, count in roles.tally.take_counts().items():
            metrics.count(name, count)
        record = metrics.as_record()
        folder.append_metrics(record)
        console.show(record)
        loop.health.check(step)
