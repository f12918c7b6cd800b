"""What goes into a checkpoint: the models' tensors, and all that resuming or exporting needs beside them."""

import shutil
from pathlib import Path
from typing import Any

from conf.saved import saved_config
from trainer.checkpoints.huggingface import SMALL_FILES
from trainer.checkpoints.resuming import identity
from trainer.checkpoints.store import Checkpoint, describe, staging_path
from trainer.job import Job
from trainer.roles.worker_groups import Roles


def write_models(job: Job, roles: Roles, run_folder: Path, resumable: bool) -> Path:
    """Into a new folder that no run would resume from. If not `resumable`, only what an export reads."""
    draft = staging_path(run_folder)
    small_files = draft / SMALL_FILES
    small_files.mkdir(parents=True)
    for role, group in roles.trained.items():
        if resumable or role == "actor":
            group.save(draft / role, with_optimizer=resumable)
    job.processor.save_pretrained(small_files)
    for name in ("config.json", "generation_config.json"):
        if (job.pretrained.folder / name).exists():
            shutil.copyfile(job.pretrained.folder / name, small_files / name)
    if adapters := job.models["actor"].builder.adapters:
        adapters.save_settings(job.models["actor"].model, small_files / "adapter")
    return draft


def finish(
    draft: Path, job: Job, step: int, loop_state: dict[str, Any] | None, earlier_settings: dict[str, Any]
) -> Checkpoint:
    models = {role: identity(model) for role, model in job.models.items() if (draft / role).exists()}
    description = {"step": step, "resumable": loop_state is not None, "loop": loop_state, "models": models}
    description |= {"config": saved_config(job.config), "training_rows": len(job.train_rows)}
    return describe(draft, {**description, "earlier_settings": earlier_settings, "export": _export_notes(job)})


def _export_notes(job: Job) -> dict[str, Any]:
    """An export keeps the starting checkpoint's names and expert layout, which its user's tools are known to read."""
    stored = job.pretrained.weights
    names = [name for name in job.models["actor"].shapes if ".lora_" not in name]
    # Transformers tells the layouts apart by shape, and would misread a square tensor.
    is_ambiguous = any(len({*stored.shapes[name][-2:]}) == 1 for name in stored.transposed)
    return {
        "stored_as": {name: stored.places[name][1] for name in names},
        "transposed": [] if is_ambiguous else sorted(stored.transposed),
    }
