"""Finds a Hugging Face checkpoint, checks that it is one we can train, and opens its parts."""

import copy
import functools
import json
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars, tqdm
from safetensors import SafetensorError
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from conf.errors import ConfigError, ResourceUnavailable
from conf.paths import fingerprint
from workers.liveness import progress
from workers.models.attention.packed import IMPLEMENTATION
from workers.models.families import FAMILIES, Family
from workers.models.loading.safetensors_reader import StoredWeights
from workers.models.tiny import create_if_tiny

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]


class _DownloadProgress(tqdm):
    """Counts arriving bytes as progress: another node's download may take longer than start-up may be quiet."""

    def update(self, n: float | None = 1) -> Any:
        if n:
            progress.tick()
        return super().update(n)


class PretrainedCheckpoint:
    """Opening one reads its config only, so an unsupported model is refused before its weights download."""

    def __init__(self, path: str, key: str = "actor_rollout_ref.model.path") -> None:
        self.path = path
        self.key = key
        create_if_tiny(Path(path))
        with disable_progress_bars():
            self.folder = self._fetch(_SMALL_FILES)
        self.config = self._read_config()
        self.family: Family = FAMILIES[self.config.model_type](self.config)

    def load_processor(self, min_pixels: int | None, max_pixels: int | None) -> Any:
        try:
            processor = transformers.AutoProcessor.from_pretrained(self.folder)
        except (OSError, ValueError, ImportError) as error:
            raise ConfigError(f"Cannot load the processor of {self.path}: {error}") from None
        if not hasattr(processor, "image_processor") or not processor.chat_template:
            raise ConfigError(
                f"{self.path} has no image processor or no chat template. "
                "Save the base model's processor into that folder."
            )
        self.family.limit_pixels(processor, min_pixels, max_pixels)
        return processor

    def empty_model(self) -> Any:
        """The stock model with its weights on the meta device. Its buffers, which no file holds, are real."""

        def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
            return weight if weight.is_meta else nn.Parameter(weight.to("meta"))

        with register_module_parameter_registration_hook(to_meta):
            return transformers.AutoModelForImageTextToText.from_config(
                copy.deepcopy(self.config),
                dtype=torch.float32,
                attn_implementation={"text_config": IMPLEMENTATION, "vision_config": "sdpa"},
            )

    @functools.cached_property
    def weights(self) -> StoredWeights:
        """Downloads them if need be."""
        folder = self._fetch(["*.safetensors"])
        index = folder / "model.safetensors.index.json"
        try:
            # As in Transformers, other files in the folder are not the model's.
            if (folder / "model.safetensors").exists():
                names = ["model.safetensors"]
            elif index.exists():
                names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            else:
                raise ConfigError(
                    f"{self.path} has no .safetensors file of a model, or lacks its index. "
                    f"Point {self.key} at a checkpoint with its weights."
                )
            return StoredWeights([folder / name for name in names], self.family)
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise ConfigError(
                f"Cannot read the weights of {self.path}: {error}. Download or copy them again."
            ) from None

    @functools.cached_property
    def fingerprints(self) -> dict[str, str]:
        return {file.name: fingerprint(file) for file in (self.folder / "config.json", *self.weights.files)}

    def has_files(self, fingerprints: dict[str, str]) -> bool:
        """By their contents, whatever they are called now."""
        return sorted(self.fingerprints.values()) == sorted(fingerprints.values())

    @property
    def stop_tokens(self) -> list[int]:
        try:
            settings = transformers.GenerationConfig.from_pretrained(self.folder)
        except OSError:
            settings = transformers.GenerationConfig.from_model_config(self.config)
        declared = settings.eos_token_id
        return declared if isinstance(declared, list) else [] if declared is None else [declared]

    def _fetch(self, patterns: list[str]) -> Path:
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

    def _read_config(self) -> Any:
        file = self.folder / "config.json"
        try:
            model_type = json.loads(file.read_bytes()).get("model_type")
            if model_type not in FAMILIES:
                raise ConfigError(
                    f"{self.path} is a {model_type} model, which is not supported. Set {self.key} to a Qwen3-VL, "
                    f"Qwen3-VL-MoE, Qwen2.5-VL or SmolVLM checkpoint (model_type {', '.join(FAMILIES)})."
                )
            config = transformers.AutoConfig.from_pretrained(self.folder)
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"Cannot read {file}: {error}. Set {self.key} to a Hugging Face checkpoint's folder."
            ) from None
        if getattr(config, "quantization_config", None):
            raise ConfigError(
                f"{self.path} is quantised, which is not supported. Set {self.key} to the unquantised model."
            )
        if getattr(config.text_config, "use_sliding_window", False):
            raise ConfigError(
                f"{self.path} uses sliding-window attention, which is not supported. Turn it off in {file}."
            )
        return config
