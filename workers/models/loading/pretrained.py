"""Finds or downloads a pretrained Hugging Face model, and opens its config, processor and weights."""

import functools
import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars, tqdm
from safetensors import SafetensorError
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.initialization import no_init_weights

from conf.errors import ConfigError, ResourceUnavailable
from conf.paths import bytes_fingerprint, fingerprint
from conf.text_files import read_json
from workers.liveness import progress
from workers.models.families import Family
from workers.models.families.loading import read_family
from workers.models.loading.safetensors_reader import StoredWeights
from workers.models.loading.settings_files import readable_folder
from workers.models.loading.training_checkpoints import is_settings_of_checkpoint, refuse_training_checkpoint
from workers.models.tiny import create_if_tiny

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]


class _DownloadProgress(tqdm):
    """Reports arriving bytes to the watchdog as progress, since a download may outlast the start-up timeout."""

    def update(self, n: float | None = 1) -> Any:
        if n:
            progress.tick()
        return super().update(n)


class ModelFolder:
    """The files of a Hugging Face model, given by a folder or a hub id. Opening it downloads only the small ones."""

    def __init__(self, path: str, key: str) -> None:
        self.path = path
        self.key = key
        create_if_tiny(Path(path))
        with disable_progress_bars():
            self.folder = self._fetch(_SMALL_FILES)
        if not is_settings_of_checkpoint(self.folder):
            refuse_training_checkpoint(self.folder, key)
        config_file, generation_file = self.folder / "config.json", self.folder / "generation_config.json"
        if not config_file.exists():
            raise ConfigError(f"There is no {config_file}. Set {key} to a Hugging Face checkpoint's folder.")
        # They are kept for checkpoints, since the folder may go away during a run.
        self.configs = {file.name: read_json(file) for file in (config_file, generation_file) if file.exists()}

    @functools.cached_property
    def weight_files(self) -> list[Path]:
        """The model's safetensors files, which are downloaded on first use."""
        folder = self._fetch(["*.safetensors"])
        refuse_training_checkpoint(folder, self.key)
        index = folder / "model.safetensors.index.json"
        try:
            # As in Transformers, other files in the folder are not the model's.
            if (folder / "model.safetensors").exists():
                names = ["model.safetensors"]
            elif index.exists():
                names = sorted(set(read_json(index)["weight_map"].values()))
            else:
                raise ConfigError(
                    f"{self.path} has no .safetensors file of a model, or lacks its index. "
                    f"Point {self.key} at a checkpoint with its weights."
                )
        except (OSError, ValueError, KeyError) as error:
            raise self.unreadable_weights(error) from None
        return [folder / name for name in names]

    def unreadable_weights(self, error: Exception) -> ConfigError:
        return ConfigError(f"Cannot read the weights of {self.path}: {error}. Download or copy them again.")

    def _fetch(self, patterns: list[str]) -> Path:
        """Returns the model's folder. For a hub id, it first downloads the files that match the patterns."""
        if os.path.isdir(self.path):
            return Path(self.path)
        if os.path.isabs(self.path) or self.path.count("/") != 1:
            raise ResourceUnavailable(
                f"There is no folder {self.path}. Set {self.key} to a checkpoint's folder or a hub id."
            )
        try:
            return Path(
                snapshot_download(
                    self.path, allow_patterns=patterns, ignore_patterns="*/*", tqdm_class=_DownloadProgress
                )
            )
        except Exception as error:  # The hub client raises its own errors and its HTTP library's.
            raise ResourceUnavailable(
                f"{self.path} is not a folder here, and the Hugging Face hub did not supply it "
                f"({type(error).__name__}: {str(error).strip().partition(os.linesep)[0]}). "
                f"Correct {self.key}, or download the model and name its folder."
            ) from None


class PretrainedCheckpoint(ModelFolder):
    """A pretrained model's folder.

    Opening it reads only the config, so an unsupported model is refused before its weights are downloaded.
    """

    def __init__(self, path: str, key: str = "actor_rollout_ref.model.path", family: str | None = None) -> None:
        """`family` is the import path of the user's own family, if the job has one."""
        super().__init__(path, key)
        self.family: Family = read_family(self.configs["config.json"], self.folder / "config.json", path, key, family)
        if not all(isinstance(token, int) for token in self.stop_tokens):
            file = self.folder / "generation_config.json"
            raise ConfigError(f"Cannot read {file}: eos_token_id is not token ids. Write whole numbers.")

    def load_processor(self, min_pixels: int | None, max_pixels: int | None) -> Any:
        """Loads the processor, and sets the limits on an image's size in it."""
        try:
            processor = self.family.load_processor(readable_folder(self.folder))
        except (OSError, ValueError, TypeError, ImportError) as error:
            raise ConfigError(f"Cannot load the processor of {self.path}: {error}") from None
        if self.family.reads_images and not hasattr(processor, "image_processor"):
            raise ConfigError(f"{self.path} has no image processor. Save the base model's processor into that folder.")
        self.family.limit_pixels(processor, min_pixels, max_pixels)
        return processor

    def empty_model(self) -> Any:
        """Builds the model with its weights on the meta device. Its buffers, which no file holds, are real."""

        def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
            return weight if weight.is_meta else nn.Parameter(weight.to("meta"))

        # Initializing meta weights does nothing, and would take four fifths of the time.
        try:
            with register_module_parameter_registration_hook(to_meta), no_init_weights():
                model = self.family.build_model()
        except (KeyError, ValueError, TypeError) as error:
            raise ConfigError(f"Cannot build {self.path}: {error!r}. Correct its config.json.") from None
        model.tie_weights()
        return model

    @functools.cached_property
    def weights(self) -> StoredWeights:
        """An index of the tensors in `weight_files`."""
        try:
            return StoredWeights(self.weight_files, self.family)
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise self.unreadable_weights(error) from None

    @functools.cached_property
    def fingerprints(self) -> dict[str, str]:
        """The fingerprints of config.json and of the weight files, by file name."""
        # The config counts in the form in which Transformers writes it, however an editor has saved it since.
        config = json.dumps(self.configs["config.json"], indent=2, sort_keys=True) + "\n"
        weights = {file.name: fingerprint(file) for file in self.weights.files}
        return {"config.json": bytes_fingerprint(config.encode()), **weights}

    def has_files(self, fingerprints: dict[str, str]) -> bool:
        """Returns whether the model's files have these fingerprints, whatever the files are called."""
        wanted = sorted(fingerprints.values())
        if wanted == sorted(self.fingerprints.values()):
            return True
        # Checkpoints of format 1 have the fingerprint of the config's bytes.
        return wanted == sorted(
            (self.fingerprints | {"config.json": fingerprint(self.folder / "config.json")}).values()
        )

    @property
    def stop_tokens(self) -> list[int]:
        return self.family.stop_tokens(self.configs.get("generation_config.json"))
