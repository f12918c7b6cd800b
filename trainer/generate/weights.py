"""Finds the weights to generate with: those of a model, of a run's export, or of a training checkpoint."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from conf.errors import ConfigError, ResourceUnavailable
from conf.frozen import with_values
from conf.generate_settings import without_adapters
from conf.paths import fingerprint
from conf.schema import Config
from trainer.checkpoints.integrity import check_exported_weights
from trainer.checkpoints.store import DESCRIPTION, HF_CONFIG_FOLDER, Checkpoint, list_checkpoints
from trainer.data.file_cache import digest
from trainer.job import Job
from trainer.outputs.archive import has_training_output
from workers.checksums import checksums
from workers.models.loading.pretrained import PretrainedCheckpoint
from workers.weight_source import SavedActor

log = logging.getLogger(__name__)

_PATH, _ADAPTER = "actor_rollout_ref.model.path", "actor_rollout_ref.model.lora_adapter_path"


@dataclass(frozen=True)
class Weights:
    """Where the weights are. A checkpoint's are read from it directly, with no export in between."""

    label: str
    checkpoint: Checkpoint | None = None
    base_candidates: tuple[str, ...] = ()  # Where the model may be that a checkpoint's adapters belong to.

    def check(self, job: Job) -> SavedActor | None:
        """Raises ConfigError if the files are damaged, and returns the checkpoint's actor if there is one."""
        if not self.checkpoint:
            job.models["actor"].check_weights()
            check_exported_weights([*job.pretrained.weights.files, *_adapter_files(job)], checksums)
            return None
        self.checkpoint.check_tensors()
        actor = self.checkpoint.description["models"]["actor"]
        base = self._find_base(actor["fingerprints"], job) if actor["lora_scales"] else None
        return SavedActor(self.checkpoint.folder / "actor", base, actor["lora_scales"])

    def fingerprint(self, job: Job) -> str:
        if self.checkpoint:
            return digest(sorted(map(fingerprint, (self.checkpoint.folder / "actor").iterdir())))
        adapters = job.models["actor"].builder.adapters
        scales = adapters and adapters.scales(job.models["actor"].model)
        return digest(job.pretrained.fingerprints, list(map(fingerprint, _adapter_files(job))), scales)

    def _find_base(self, fingerprints: dict[str, str], job: Job) -> str:
        for path in self.base_candidates:
            try:
                if PretrainedCheckpoint(path, family=job.config.actor_rollout_ref.model.family).has_files(fingerprints):
                    return path
            except ResourceUnavailable:
                continue
        raise ConfigError(
            f"{self.label} holds LoRA adapters, and the model that they were trained on is no longer "
            f"{self.base_candidates[0]}. Set trainer.resume_from_path={self.label}, and {_PATH} to that model's folder."
        )


def find_weights(config: Config, typed: set[str]) -> tuple[Config, Weights]:
    """Returns the config with a model's folder as its path, and the weights that the user named."""
    model, trainer = config.actor_rollout_ref.model, config.trainer
    # A run's saved config names the checkpoint that it resumed from, which must not win over a typed model.
    resumes = bool(trainer.resume_from_path) and (_PATH not in typed or "trainer.resume_from_path" in typed)
    named = Path((resumes and trainer.resume_from_path) or model.path)
    is_run = (named / "manifest.json").exists() and not (named / "config.json").exists()
    is_checkpoint = (named / DESCRIPTION).exists() or (named.parent / DESCRIPTION).exists() or list_checkpoints(named)
    if (is_run or is_checkpoint) and model.lora_adapter_path and _ADAPTER in typed:
        raise ConfigError(f"{named} holds all that its run trained, adapters included. Remove {_ADAPTER}.")
    if is_run and (named / "final").is_dir():
        final = str(named / "final")
        return with_values(config, {_PATH: final, **without_adapters()}), Weights(final)
    if not (is_checkpoint or resumes):
        if is_run:
            raise ConfigError(f"The run in {named} has no final model and no checkpoint yet. Name another {_PATH}.")
        folder = Path(trainer.default_local_dir)
        if has_training_output(folder) and not named.is_relative_to(folder):
            log.warning("Using %s, and not what was trained in %s. For that, set %s to it.", named, folder, _PATH)
        return config, Weights(" with ".join(filter(None, (model.path, model.lora_adapter_path))))
    saved = Checkpoint.open(named)
    actor = saved.description["models"]["actor"]
    changes = {_PATH: str(saved.folder / HF_CONFIG_FOLDER), **without_adapters()}
    changes["actor_rollout_ref.model.family"] = model.family or actor.get("family")
    moved = [model.path] if resumes and os.path.isdir(model.path) else []
    return with_values(config, changes), Weights(str(saved.folder), saved, (actor["path"], *moved))


def _adapter_files(job: Job) -> Iterator[Path]:
    adapters = job.models["actor"].builder.adapters
    yield from adapters.stored.files if adapters and adapters.stored else ()
