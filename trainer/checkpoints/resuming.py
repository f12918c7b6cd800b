"""Finds the checkpoint that a run resumes from, and refuses one that does not fit the job."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from conf.errors import ConfigError
from conf.saved import flat, saved_config
from conf.setting import walk
from trainer.checkpoints.store import Checkpoint, list_checkpoints
from trainer.job import Job
from workers.models.loading.meta_model import MetaModel

log = logging.getLogger(__name__)

_OR_START_ANEW = "To start anew, change trainer.default_local_dir or set trainer.resume_mode=disable."
# The keys in these sections do not change what is learnt, except for those that follow.
_RUNTIME_SECTIONS = ("trainer.", "ray_kwargs.", "global_profiler.")
_TRAINING_KEYS = ("trainer.seed", "trainer.critic_warmup", "trainer.v1.")
# These change only speed and memory, and their defaults differ between releases.
_SPEED_KEYS = (".logits_chunk_size", ".use_torch_compile")


def find_start(job: Job, inputs: dict[str, str], in_sweep: bool) -> Checkpoint | None:
    """Returns the checkpoint to resume from under `trainer.resume_mode`, or None to start from the beginning.

    `inputs` are the job's `input_fingerprints`.
    """
    trainer = job.config.trainer
    if trainer.resume_mode == "auto" and list_checkpoints(Path(trainer.default_local_dir)):
        saved = Checkpoint.open(Path(trainer.default_local_dir))
    elif trainer.resume_from_path:
        saved = Checkpoint.open(Path(trainer.resume_from_path))
    else:
        return None
    for problem in _mismatches(job, saved):
        raise ConfigError(f"Cannot resume from {saved.folder}: {problem} {_OR_START_ANEW}")
    if changed := _changed_settings(job, inputs, saved):
        # A sweep's folders are only numbered, and a finished run would pass off its model as this job's.
        is_finished = saved.step == job.total_steps and not trainer.val_only
        training_keys = list(filter(_affects_training, changed))
        if training_keys and (in_sweep or is_finished) and saved.folder.parent == Path(trainer.default_local_dir):
            raise ConfigError(f"{saved.folder} is of a run with another {', '.join(training_keys)}. {_OR_START_ANEW}")
        log.warning("Since %s was saved, these settings changed: %s.", saved.folder.name, ", ".join(changed))
    if not trainer.val_only and saved.description["training_rows"] != len(job.train_rows):
        before, now = saved.description["training_rows"], len(job.train_rows)
        log.warning("There were %d training rows and are now %d, so this epoch may repeat or skip some.", before, now)
    return saved


def earlier_settings(job: Job, inputs: dict[str, str], saved: Checkpoint) -> dict[str, Any]:
    """Returns the training settings that earlier steps used and this job has changed, for the manifest."""
    changed = _changed_settings(job, inputs, saved).items()
    settings = {f"{key} up to step {saved.step}": value for key, value in changed if _affects_training(key)}
    return saved.description.get("earlier_settings", {}) | settings


def _mismatches(job: Job, saved: Checkpoint) -> Iterator[str]:
    if not saved.description["resumable"]:
        yield "it holds only weights. Export it, and set actor_rollout_ref.model.path to the result."
    was_sft = dict(flat(saved.description["config"])).get("algorithm.sft.enable", False)
    if was_sft != job.config.algorithm.sft.enable and not job.config.trainer.val_only:
        yield (
            f"it was saved by {'SFT' if was_sft else 'RL'}. To go on from its weights, set "
            "actor_rollout_ref.model.path to that run's final/."
        )
    if saved.step > job.total_steps and not job.config.trainer.val_only:
        yield f"it is of step {saved.step}, and this run ends at {job.total_steps}. Raise trainer.total_training_steps."
    for role, model in job.models.items():
        before, now = saved.description["models"].get(role), model_identity(model)
        if before is None:
            yield f"it has no {role}."
        elif not model.builder.pretrained.has_files(before["fingerprints"]):
            yield (
                f"its {role} is a different model. It started from {before['path']}, "
                f"whose files were not those now at {now['path']}."
            )
        elif any(before[part] != now[part] for part in ("trained", "lora_scales")):
            yield f"its {role} trained other weights. Set `freeze` and the LoRA keys as they were."


def _changed_settings(job: Job, inputs: dict[str, str], saved: Checkpoint) -> dict[str, Any]:
    """Returns the old value of each key that has changed, and the old fingerprint of each input that has.

    What only one side has is left out, since releases differ in it, unless it is an entry of a free-form mapping.
    So is a key that either side leaves to the plan.
    """
    before = dict(flat(saved.description["config"])) | saved.description.get("inputs", {})
    now = dict(flat(saved_config(job.config))) | inputs
    in_mappings = tuple(f"{key}." for key, _, _ in walk(job.config))
    compared = [key for key in now | before if (key in now and key in before) or key.startswith(in_mappings)]
    by_plan = (key for key, _, member in walk(job.config) if member.metadata["rule"].by_plan)
    chosen = {key for key in by_plan if None in (before.get(key), now[key])}
    compared = [key for key in compared if key not in chosen and not key.endswith(_SPEED_KEYS)]
    return {key: before.get(key) for key in compared if before.get(key) != now.get(key)}


def _affects_training(key: str) -> bool:
    return key.startswith(_TRAINING_KEYS) or not key.startswith(_RUNTIME_SECTIONS)


def model_identity(model: MetaModel) -> dict[str, Any]:
    """Describes a model for a checkpoint, which fits only a model that matches in everything but the paths."""
    builder = model.builder
    return {
        "path": builder.config.path,
        "family": builder.config.family,
        "fingerprints": builder.pretrained.fingerprints,
        "trained": {name: list(model.shapes[name]) for name in model.trained},
        "lora_scales": builder.adapters.scales(model.model) if builder.adapters else {},
    }
