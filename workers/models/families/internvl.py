"""InternVL 3 and 3.5 in Transformers' form: square tiles and a thumbnail, a Qwen decoder, and one axis of positions."""

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from conf.errors import ConfigError
from workers.batch import Prompt
from workers.models.engine_inputs import EnginePrompt, EngineQuirks, ImageInputs
from workers.models.families.base import Family, Grid, Piece
from workers.models.families.dims import VisionDims

_DECODERS = ("qwen2", "qwen3", "qwen3_moe")


class InternVL(Family):
    label = "InternVL"
    tower_path = "model.vision_tower"
    control_tokens = r"<\|(im_start|im_end|endoftext)\|>|</?img>|<video>"
    delimits_images = True
    fuses_norms = True
    fuses_layers = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.has_qk_norm = config.text_config.model_type != "qwen2"
        # The outer setting defaults to true, also for a config.json from before it existed whose head is not tied.
        config.tie_word_embeddings = config.tie_word_embeddings and config.text_config.tie_word_embeddings

    def unsupported(self) -> Iterator[str]:
        if (decoder := self.text_config.model_type) not in _DECODERS:
            yield f"text_config.model_type={decoder}"
        for name, usual in (("vision_feature_layer", -1), ("vision_feature_select_strategy", "default")):
            if (value := getattr(self.config, name)) != usual:
                yield f"{name}={value}"
        yield from super().unsupported()

    @property
    def vision(self) -> VisionDims:
        vision = self.config.vision_config
        return VisionDims(
            layers=vision.num_hidden_layers,
            hidden_size=vision.hidden_size,
            heads=vision.num_attention_heads,
            intermediate_size=vision.intermediate_size,
            patch_size=vision.patch_size[0],
            channels=vision.num_channels,
            has_rms_norm=vision.norm_type == "rms_norm",
            tile_size=self._tile_size,
        )

    @property
    def merge_size(self) -> int:
        return round(1 / self.config.downsample_ratio)

    @property
    def _tile_size(self) -> int:
        return self.config.vision_config.image_size[0]

    def weight_name(self, stored: str) -> str:
        """Converts the names in the published files, where `language_model` is a whole model with its head."""
        name = re.sub(r"^(model\.)?language_model\.(?=lm_head\.)", "", stored)
        name = re.sub(r"^(model\.)?language_model\.(model\.)?", f"{self.decoder_path}.", name)
        return f"model.{name}" if name.startswith(("vision_tower.", "multi_modal_projector.")) else name

    def limit_pixels(self, processor: Any, min_pixels: int | None, max_pixels: int | None) -> None:
        """Limits the number of tiles that an image is cut into. Its thumbnail does not count."""
        images, area = processor.image_processor, self._tile_size**2
        if max_pixels and max_pixels < area:
            raise ConfigError(f"data.max_pixels={max_pixels} is less than one tile. Make it at least {area}.")
        images.crop_to_patches = True  # The processor passes this in each call, whatever the file says.
        least = math.ceil(min_pixels / area) if min_pixels else images.min_patches
        images.max_patches = max_pixels // area if max_pixels else max(images.max_patches, least)
        images.min_patches = min(least, images.max_patches)

    def vision_inputs(self, processed: Any, modalities: list[str]) -> list[Piece]:
        return list(map(self._piece, processed["pixel_values"].split(1)))

    def blank(self) -> Piece:
        """Returns a whole tile. A smaller one would interpolate the positions, with a nondeterministic gradient."""
        return self._piece(torch.zeros(1, self.vision.channels, self._tile_size, self._tile_size, dtype=torch.uint8))

    def _piece(self, tile: Tensor) -> Piece:
        """Wraps one tile, [1, channels, side, side]."""
        side = tile.shape[-1] // self.vision.patch_size
        return Piece(tile, (1, side, side))

    def box_extent(self, height: int, width: int) -> tuple[int, int]:
        return 1000, 1000

    def layers(self, model: Any) -> tuple[nn.ModuleList, nn.ModuleList]:
        return model.model.vision_tower.encoder.layer, model.model.language_model.layers

    def aligners(self, model: Any) -> list[nn.Module]:
        return [model.model.multi_modal_projector]

    def run_tower(self, model: Any, pixels: Tensor, grids: list[Grid]) -> list[Tensor]:
        """Returns [tiles, tokens per tile, patches per token x width], without the class token."""
        patches = self.tower(model)(pixels).last_hidden_state[:, 1:].unflatten(1, grids[0][1:])
        return [model.model.pixel_shuffle(patches, self.config.downsample_ratio).flatten(1, 2)]

    def align(self, model: Any, features: list[Tensor]) -> list[Tensor]:
        return [model.model.multi_modal_projector(features[0]).flatten(0, 1)]

    def engine_quirks(self, engine: str) -> EngineQuirks | None:
        return EngineQuirks(splits_experts=True) if engine == "vllm" else None

    def engine_prompt(self, engine: str, prompt: Prompt) -> EnginePrompt:
        """Describes each tile to vLLM as an image of one tile, which it calls a patch."""
        metadata = {"image_num_patches": [1], "image_token_id": [self.config.image_token_id]}
        tile = ImageInputs("image", "pixel_values", metadata)
        return EnginePrompt(prompt.token_ids.tolist(), [tile] * len(prompt.images))

    def engine_config(self, stored: dict[str, Any], stop_token: int) -> dict[str, Any]:
        return super().engine_config(stored, stop_token) | {"tie_word_embeddings": self.ties_embeddings}
