"""Finds a Hugging Face checkpoint, checks that it is one we can train, and loads its parts."""

import json
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars
from safetensors import SafetensorError

from conf.errors import Refusal
from workers.models.attention import IMPLEMENTATION
from workers.models.families import FAMILIES, Family
from workers.models.tiny import create_if_tiny

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]


class Checkpoint:
    """Opening one reads its config only, so an unsupported model is refused before its weights download."""

    def __init__(self, path: str, key: str = "actor_rollout_ref.model.path") -> None:
        self.path = path
        self.key = key
        create_if_tiny(Path(path))
        with disable_progress_bars():
            self.folder = self._fetch(_SMALL_FILES)
        self.config = self._read_config()
        self.family: Family = FAMILIES[self.config.model_type](self.config)

    def fetch_weights(self) -> None:
        if not any(self._fetch(["*.safetensors"]).glob("*.safetensors")):
            raise Refusal(f"{self.path} has no .safetensors file. Point {self.key} at a checkpoint with its weights.")

    def load_processor(self, min_pixels: int | None, max_pixels: int | None) -> Any:
        try:
            processor = transformers.AutoProcessor.from_pretrained(self.folder)
        except (OSError, ValueError, ImportError) as error:
            raise Refusal(f"Cannot load the processor of {self.path}: {error}") from None
        if not hasattr(processor, "image_processor") or not processor.chat_template:
            raise Refusal(
                f"{self.path} has no image processor or no chat template. "
                "Save the base model's processor into that folder."
            )
        self.family.limit_pixels(processor, min_pixels, max_pixels)
        return processor

    def load_model(self, device: str, dtype: torch.dtype) -> Any:
        transformers.logging.disable_progress_bar()
        self.fetch_weights()  # Only another node than the driver's has anything left to download.
        try:
            model, report = transformers.AutoModelForImageTextToText.from_pretrained(
                self.folder,
                dtype=dtype,
                attn_implementation={"text_config": IMPLEMENTATION, "vision_config": "sdpa"},
                ignore_mismatched_sizes=True,  # They are refused below, by name.
                output_loading_info=True,
            )
        except (OSError, SafetensorError) as error:
            raise Refusal(f"Cannot read the weights of {self.path}: {error}. Download or copy them again.") from None
        # Transformers fills these with random numbers and goes on.
        absent = sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])])
        if absent:
            raise Refusal(
                f"{self.path} lacks {len(absent)} of the tensors that its config.json describes, such as {absent[0]}. "
                f"Point {self.key} at a whole checkpoint."
            )
        return model.to(device)

    def _fetch(self, patterns: list[str]) -> Path:
        if os.path.isdir(self.path):
            return Path(self.path)
        if os.path.isabs(self.path) or self.path.count("/") != 1:
            raise Refusal(f"There is no folder {self.path}. Set {self.key} to a checkpoint's folder or a hub id.")
        try:
            return Path(snapshot_download(self.path, allow_patterns=patterns, ignore_patterns="*/*"))
        except Exception as error:  # The hub client raises its own errors and its HTTP library's.
            raise Refusal(
                f"{self.path} is not a folder here, and the Hugging Face hub did not supply it "
                f"({type(error).__name__}: {str(error).strip().partition(os.linesep)[0]}). "
                f"Correct {self.key}, or download the model and name its folder."
            ) from None

    def _read_config(self) -> Any:
        file = self.folder / "config.json"
        try:
            model_type = json.loads(file.read_bytes()).get("model_type")
            if model_type not in FAMILIES:
                raise Refusal(
                    f"{self.path} is a {model_type} model, which is not supported. Set {self.key} to a Qwen3-VL, "
                    f"Qwen3-VL-MoE, Qwen2.5-VL or SmolVLM checkpoint (model_type {', '.join(FAMILIES)})."
                )
            config = transformers.AutoConfig.from_pretrained(self.folder)
        except (OSError, ValueError) as error:
            raise Refusal(
                f"Cannot read {file}: {error}. Set {self.key} to a Hugging Face checkpoint's folder."
            ) from None
        if getattr(config, "quantization_config", None):
            raise Refusal(f"{self.path} is quantised, which is not supported. Set {self.key} to the unquantised model.")
        if getattr(config.text_config, "use_sliding_window", False):
            raise Refusal(f"{self.path} uses sliding-window attention, which is not supported. Turn it off in {file}.")
        return config


def save_model(model: Any, folder: Path) -> None:
    """Transformers loads generation settings that it refuses to save, such as a temperature without sampling."""
    settings, model.generation_config = model.generation_config, transformers.GenerationConfig()
    try:
        model.save_pretrained(folder)
    finally:
        model.generation_config = settings
    settings.to_json_file(folder / "generation_config.json")
