"""The text-only families: Qwen3, Qwen3-MoE, Qwen2.5 and Llama."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from workers.batch import Prompt
from workers.models.attention.packed import IMPLEMENTATION
from workers.models.engine_inputs import EnginePrompt, EngineQuirks
from workers.models.families.base import Family, Grid, Piece
from workers.models.families.dims import VisionDims


class TextProcessor:
    """Gives a tokenizer the interface of a processor."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.chat_template = tokenizer.chat_template

    def __call__(self, text: list[str], **options: Any) -> Any:
        return self.tokenizer(text, **options)

    def save_pretrained(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)

    def to_json_string(self) -> str:
        """Returns the settings besides the tokenizer's, of which there are none."""
        return "{}"


class TextFamily(Family):
    """The base class of models without a vision tower. Its tower and aligner are empty, so they count as frozen."""

    decoder_path = "model"
    tower_path = "model.no_tower"  # No weight's name starts with this.
    reads_images = False

    @property
    def vision(self) -> VisionDims:
        return VisionDims(layers=0, hidden_size=0, heads=0, intermediate_size=0, patch_size=0, channels=0)

    @property
    def merge_size(self) -> int:
        return 1

    @property
    def placeholder_ids(self) -> list[int]:
        return []

    def reads_prompts_of(self, other: Family) -> bool:
        """Only the tokenizer decides that for two text-only models, and the caller compares those."""
        return not other.reads_images

    def build_model(self) -> Any:
        return transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(self.config), dtype=torch.float32, attn_implementation=IMPLEMENTATION
        )

    def load_processor(self, folder: Path) -> TextProcessor:
        return TextProcessor(transformers.AutoTokenizer.from_pretrained(folder))

    def weight_name(self, stored: str) -> str:
        """Adds the prefix that is missing from the files of a decoder that was saved without its head."""
        return f"model.{stored}" if stored.startswith(("layers.", "embed_tokens.", "norm.")) else stored

    def limit_pixels(self, processor: Any, min_pixels: int | None, max_pixels: int | None) -> None:
        pass

    def vision_inputs(self, processed: Any, modalities: list[str]) -> list[Piece]:
        return []

    def blank(self) -> Piece:
        return Piece(torch.zeros(0, dtype=torch.uint8), (1, 1, 1))

    def tower(self, model: Any) -> nn.Module:
        return nn.Identity()

    def layers(self, model: Any) -> tuple[nn.ModuleList, nn.ModuleList]:
        return nn.ModuleList(), model.get_submodule(self.decoder_path).layers

    def aligners(self, model: Any) -> list[nn.Module]:
        return []

    def run_tower(self, model: Any, pixels: Tensor, grids: list[Grid]) -> list[Tensor]:
        return []

    def align(self, model: Any, features: list[Tensor]) -> list[Tensor]:
        return []

    def engine_quirks(self, engine: str) -> EngineQuirks | None:
        return EngineQuirks(splits_experts=True)

    def engine_prompt(self, engine: str, prompt: Prompt) -> EnginePrompt:
        return EnginePrompt(prompt.token_ids.tolist(), [])


class Llama(TextFamily):
    """Llama, and the models with its `model_type`, such as SmolLM2."""

    label = "Llama"
    control_tokens = r"<\|((begin|end)_of_text|(start|end)_header_id|eo[tm]_id|im_start|im_end|endoftext)\|>"
    has_megatron_form = True
    fuses_norms = True
    fuses_layers = True


class Qwen25(Llama):
    label = "Qwen2.5"
    control_tokens = r"<\|(im_start|im_end|endoftext)\|>"


class Qwen3(Qwen25):
    label = "Qwen3"
    has_qk_norm = True
