"""Gemma 3, which sees each image as one square tile, attends both ways within it, and has sliding windows."""

import functools
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from conf.errors import ConfigError
from workers.batch import Prompt
from workers.models.engine_inputs import EnginePrompt, EngineQuirks, ImageInputs
from workers.models.families.base import HEAD_WEIGHT, Family, Grid, Piece
from workers.models.families.dims import DecoderDims, VisionDims


class Gemma3(Family):
    label = "Gemma 3"
    tower_path = "model.vision_tower"
    control_tokens = r"<(bos|eos|pad|(start|end)_of_(turn|image)|image_soft_token)>"
    delimits_images = True
    has_qk_norm = True
    has_zero_centered_norms = True

    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        if self.text_config.use_bidirectional_attention:
            yield "use_bidirectional_attention=True"

    @functools.cached_property
    def decoder(self) -> DecoderDims:
        return replace(super().decoder, has_bidirectional_images=True)

    @property
    def vision(self) -> VisionDims:
        return VisionDims.of_tiles(self.config.vision_config)

    @property
    def merge_size(self) -> int:
        return self._side // int(self.config.mm_tokens_per_image**0.5)

    @property
    def _side(self) -> int:
        """The side of a tile, in patches."""
        return self.config.vision_config.image_size // self.config.vision_config.patch_size

    def weight_name(self, stored: str) -> str:
        """Converts the names in the published files, which predate the wrapping `model`."""
        name = re.sub(r"^language_model\.(model\.)?", "language_model.", stored).replace(".vision_model.", ".")
        if name.removeprefix("language_model.") == HEAD_WEIGHT:
            return HEAD_WEIGHT
        return name if name.startswith("model.") else f"model.{name}"

    def load_processor(self, folder: Path) -> Any:
        processor = super().load_processor(folder)
        if getattr(getattr(processor, "image_processor", None), "do_pan_and_scan", False):
            raise ValueError("do_pan_and_scan is not supported; set it to false")
        return processor

    def limit_pixels(self, processor: Any, min_pixels: int | None, max_pixels: int | None) -> None:
        side = self.config.vision_config.image_size
        if (min_pixels or 0) > side**2 or (max_pixels or side**2) < side**2:
            raise ConfigError(
                f"Gemma 3 scales every image to {side} x {side} pixels. Remove data.min_pixels and data.max_pixels."
            )

    def vision_inputs(self, processed: Any, modalities: list[str]) -> list[Piece]:
        return [Piece(tile, (1, self._side, self._side)) for tile in processed["pixel_values"].split(1)]

    def with_image_delimiters(self, processor: Any, text: str) -> str:
        """They include line breaks, which the tokenizer merges with those of the text beside them."""
        start, token, end = (getattr(processor.tokenizer, f"{name}_token") for name in ("boi", "image", "eoi"))
        return text.replace(start, f"\n\n{start}{token}{end}\n\n")

    def blank(self) -> Piece:
        vision = self.config.vision_config
        pixels = torch.zeros(1, vision.num_channels, vision.image_size, vision.image_size, dtype=torch.uint8)
        return Piece(pixels, (1, self._side, self._side))

    def box_extent(self, height: int, width: int) -> tuple[int, int]:
        return 1000, 1000

    def layers(self, model: Any) -> tuple[nn.ModuleList, nn.ModuleList]:
        return model.model.vision_tower.encoder.layers, model.model.language_model.layers

    def aligners(self, model: Any) -> list[nn.Module]:
        return [model.model.multi_modal_projector]

    def run_tower(self, model: Any, pixels: Tensor, grids: list[Grid]) -> list[Tensor]:
        return [self.tower(model)(pixel_values=pixels).last_hidden_state]

    def align(self, model: Any, features: list[Tensor]) -> list[Tensor]:
        return [model.model.multi_modal_projector(features[0]).flatten(0, 1)]

    def engine_quirks(self, engine: str) -> EngineQuirks | None:
        # vLLM takes the tower's weights only under their names in the published files.
        renamed = {f"{self.tower_path}.": f"{self.tower_path}.vision_model."}
        return EngineQuirks(renamed_prefixes=renamed) if engine == "vllm" else None

    def engine_prompt(self, engine: str, prompt: Prompt) -> EnginePrompt:
        """Describes each image to vLLM as one tile, which it calls a patch."""
        image = ImageInputs("image", "pixel_values", {"num_patches": [1]})
        return EnginePrompt(prompt.token_ids.tolist(), [image] * len(prompt.images))
