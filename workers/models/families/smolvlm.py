"""SmolVLM (Idefics3) and SmolVLM2: square tiles, a connector outside the vision tower, and one axis of positions."""

import logging
import math
from typing import Any

import torch
from torch import Tensor, nn

from conf.errors import ConfigError
from workers.batch import Prompt
from workers.models.engine_inputs import EnginePrompt, EngineQuirks, ImageInputs
from workers.models.families.base import Family, Grid, Piece
from workers.models.families.dims import VisionDims

# Transformers builds a default Idefics3Config on the side, then warns about that one's pad token.
logging.getLogger("transformers.configuration_utils").addFilter(lambda record: "got 128002" not in record.getMessage())


class SmolVLM(Family):
    label = "SmolVLM"
    decoder_path = "model.text_model"
    tower_path = "model.vision_model"
    control_tokens = (
        r"<\|(im_start|im_end|endoftext)\|>|<(end_of_utterance|fake_token_around_image|global-img|row_\d+_col_\d+)>"
    )
    delimits_images = True
    fuses_norms = True
    fuses_layers = True

    @property
    def vision(self) -> VisionDims:
        return VisionDims.of_tiles(self.config.vision_config)

    @property
    def merge_size(self) -> int:
        return self.config.scale_factor

    def limit_pixels(self, processor: Any, min_pixels: int | None, max_pixels: int | None) -> None:
        """Sets the size and the number of tiles so that an image stays within `max_pixels`.

        Up to one tile's area, an image becomes one smaller tile. Above that, it becomes at most a square of whole
        tiles.
        """
        if min_pixels:
            raise ConfigError(f"{self.label} scales every image up to its size limit. Remove data.min_pixels.")
        if not max_pixels:
            return
        token_side = self.vision.patch_size * self.merge_size
        if max_pixels < token_side**2:
            raise ConfigError(
                f"data.max_pixels={max_pixels} is less than one image token. Make it at least {token_side**2}."
            )
        side = math.isqrt(max_pixels)
        tile = min(self.config.vision_config.image_size, side // token_side * token_side)
        images = processor.image_processor
        images.max_image_size = {"longest_edge": tile}
        images.size["longest_edge"] = side // tile * tile
        images.do_image_splitting = side // tile > 1
        processor.image_seq_len = (tile // token_side) ** 2

    def vision_inputs(self, processed: Any, modalities: list[str]) -> list[Piece]:
        tiles = processed["pixel_values"][0]  # [tiles, channels, side, side]
        side = tiles.shape[-1] // self.vision.patch_size
        return [Piece(tile, (1, side, side)) for tile in tiles.split(1)]

    def layers(self, model: Any) -> tuple[nn.ModuleList, nn.ModuleList]:
        return model.model.vision_model.encoder.layers, model.model.text_model.layers

    def blank(self) -> Piece:
        side = self.vision.patch_size * self.merge_size
        pixels = torch.zeros(1, self.vision.channels, side, side, dtype=torch.uint8)
        return Piece(pixels, (1, self.merge_size, self.merge_size))

    def aligners(self, model: Any) -> list[nn.Module]:
        return [model.model.connector]

    def run_tower(self, model: Any, pixels: Tensor, grids: list[Grid]) -> list[Tensor]:
        return [self.tower(model)(pixel_values=pixels).last_hidden_state]

    def align(self, model: Any, features: list[Tensor]) -> list[Tensor]:
        return [model.model.connector(features[0]).flatten(0, 1)]

    def engine_quirks(self, engine: str) -> EngineQuirks | None:
        return EngineQuirks() if engine == "vllm" else None

    def engine_prompt(self, engine: str, prompt: Prompt) -> EnginePrompt:
        """Describes each tile to vLLM as an image of one tile, which vLLM's Idefics3 calls a patch."""
        tile = ImageInputs("image", "pixel_values", {"num_patches": [1]}, mask_name="pixel_attention_mask")
        return EnginePrompt(prompt.token_ids.tolist(), [tile] * len(prompt.images))


class SmolVLM2(SmolVLM):
    """SmolVLM2, which has SmolVLM's modules, and a processor that does not count an image's tokens."""

    label = "SmolVLM2"

    def image_tokens(self, processor: Any, sizes: list[tuple[int, int]]) -> list[int]:
        def count(height: int, width: int) -> int:
            _, rows, columns = processor.image_processor.get_number_of_image_patches(height, width, {})
            text = processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
            return len(processor.tokenizer.tokenize(text))

        return [count(*size) for size in sizes]
