"""Saves checkpoints: the models' tensors, and all that resuming or exporting needs beside them."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from conf.saved import saved_config
from trainer.checkpoints.huggingface import save_tensors
from trainer.checkpoints.resuming import model_identity
from trainer.checkpoints.store import (
    HF_CONFIG_FOLDER,
    UNUSED_WEIGHTS,
    Checkpoint,
    commit,
    staging_path,
    write_description,
)
from trainer.job import Job
from trainer.outputs.run_folder import RunFolder
from trainer.roles.worker_groups import Roles
from trainer.step.protocol import Step


class CheckpointSaver:
    """Writes a checkpoint into a staging folder, and commits it by renaming, so that none is ever half written."""

    def __init__(self, job: Job, roles: Roles, algorithm: Step, folder: RunFolder) -> None:
        self.job = job
        self.roles = roles
        self.algorithm = algorithm
        self.folder = folder
        keep, keep_critic = job.config.trainer.max_actor_ckpt_to_keep, job.config.trainer.max_critic_ckpt_to_keep
        self.keep = keep and max(keep, keep_critic or 0)
        # These read the starting models' files, which may be gone by the time of a save.
        self.identities = {role: model_identity(model) for role, model in job.models.items()}
        # An adapter's export reads the pretrained files anyway. The tensors are mapped, and take no memory.
        self._unused = {} if job.models["actor"].builder.adapters else job.pretrained.weights.read_unused()
        self._checksums: dict[Path, str] = {}  # Those of the files that the ranks wrote in the latest save.

    def write_staging(self, step: int) -> Path:
        """Writes the tensors of a resumable checkpoint into a new staging folder, and returns that folder."""
        staging = self._write_models(resumable=True)
        self.algorithm.save(staging, step)
        return staging

    def commit(self, staging: Path, step: int) -> Checkpoint:
        """Turns a staging folder into `global_step_N`, and removes the checkpoints that are too old to keep."""
        return commit(self._write_description(staging, step, self.algorithm.state_dict()), self.keep)

    def save_final_weights(self) -> Checkpoint:
        """Saves only the actor's weights, for the export at the end of a run whose last step has no checkpoint."""
        staging = self._write_models(resumable=False)
        checkpoint = self._write_description(staging, self.job.total_steps, None)
        return replace(checkpoint, folder=staging.rename(self.folder.unexported))

    def _write_models(self, resumable: bool) -> Path:
        job, staging = self.job, staging_path(self.folder.path)
        hf_config = staging / HF_CONFIG_FOLDER
        hf_config.mkdir(parents=True)
        self._checksums = {}
        for role, workers in self.roles.changed.items():
            if resumable or role == "actor":
                self._checksums |= workers.save(staging / role, with_optimizer=resumable and role != "ref")
        if self._unused:
            save_tensors(self._unused, staging / UNUSED_WEIGHTS)
        job.processor.save_pretrained(hf_config)
        for name, config in job.pretrained.configs.items():
            (hf_config / name).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        if adapters := job.models["actor"].builder.adapters:
            adapters.save_settings(job.models["actor"].model, hf_config / "adapter")
        return staging

    def _write_description(self, staging: Path, step: int, state: dict[str, Any] | None) -> Checkpoint:
        job = self.job
        description = {
            "step": step,
            "resumable": state is not None,
            "loop": state,
            "models": {role: identity for role, identity in self.identities.items() if (staging / role).exists()},
            "config": saved_config(job.config),
            "inputs": self.folder.inputs,
            "training_rows": len(job.train_rows),
            "earlier_settings": self.folder.earlier_settings,
            "export": self._export_format(),
        }
        return write_description(staging, description, self._checksums)

    def _export_format(self) -> dict[str, Any]:
        """Records the pretrained model's tensor names and expert layout, so that an export keeps them."""
        stored = self.job.pretrained.weights
        names = [name for name in self.job.models["actor"].shapes if ".lora_" not in name]
        # Transformers tells the expert layouts apart by shape, and would misread a square tensor.
        is_ambiguous = any(len({*stored.shapes[name][-2:]}) == 1 for name in stored.transposed)
        return {
            "stored_as": {name: stored.stored_name(name) for name in names},
            "transposed": [] if is_ambiguous else sorted(stored.transposed),
            "split": sorted(stored.split.keys() & names),
        }
