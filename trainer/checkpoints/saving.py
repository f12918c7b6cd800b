"""What goes into a checkpoint: the models' tensors, and all that resuming or exporting needs beside them."""

import shutil
from pathlib import Path
from typing import Any

from trainer.checkpoints.huggingface import SMALL_FILES
from trainer.checkpoints.store import SavedStep, describe, unfinished_path
from trainer.job import Job
from trainer.roles import Roles
from trainer.tracking.saved_config import saved_config
from workers.models.outline import ModelOutline


def write_models(job: Job, roles: Roles, run_folder: Path, resumable: bool) -> Path:
    """Into a new folder that no run would resume from. If not `resumable`, only what an export reads."""
    draft = unfinished_path(run_folder)
    small_files = draft / SMALL_FILES
    small_files.mkdir(parents=True)
    for role, group in roles.trained.items():
        if resumable or role == "actor":
            group.save(draft / role, with_optimizer=resumable)
    job.processor.save_pretrained(small_files)
    for name in ("config.json", "generation_config.json"):
        if (job.checkpoint.folder / name).exists():
            shutil.copyfile(job.checkpoint.folder / name, small_files / name)
    if adapters := job.models["actor"].source.adapters:
        adapters.save_settings(job.models["actor"].model, small_files / "adapter")
    return draft


def finish(
    draft: Path, job: Job, step: int, loop_state: dict[str, Any] | None, earlier_settings: dict[str, Any]
) -> SavedStep:
    models = {role: identity(model) for role, model in job.models.items() if (draft / role).exists()}
    description = {"step": step, "resumable": loop_state is not None, "loop": loop_state, "models": models}
    description |= {"config": saved_config(job.config), "training_rows": len(job.train_rows)}
    return describe(draft, {**description, "earlier_settings": earlier_settings, "export": _export_notes(job)})


def identity(model: ModelOutline) -> dict[str, Any]:
    """A checkpoint fits only a model that agrees in all of this but the path."""
    source = model.source
    return {
        "path": source.config.path,
        "fingerprints": source.checkpoint.fingerprints,
        "trained": {name: list(model.shapes[name]) for name in model.trained},
        "lora_scales": source.adapters.scales(model.model) if source.adapters else {},
    }


def _export_notes(job: Job) -> dict[str, Any]:
    """An export keeps the starting checkpoint's names and expert layout, which its user's tools are known to read."""
    stored = job.checkpoint.weights
    names = [name for name in job.models["actor"].shapes if ".lora_" not in name]
    # Transformers tells the layouts apart by shape, and would misread a square tensor.
    is_ambiguous = any(len({*stored.shapes[name][-2:]}) == 1 for name in stored.transposed)
    return {
        "stored_as": {name: stored.places[name][1] for name in names},
        "transposed": [] if is_ambiguous else sorted(stored.transposed),
    }
