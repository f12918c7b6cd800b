"""Qwen2.5-VL, whose vision tower has window attention and one merger."""

import re
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from transformers.vision_utils import get_vision_window_index

from workers.batch import VisionInput
from workers.models.engine_inputs import EngineQuirks, ImageInputs
from workers.models.families.base import Grid, Piece
from workers.models.families.dims import VisionDims
from workers.models.families.qwen import JoinPatches, QwenFamily, max_seqlen


def current_name(stored: str) -> str:
    """Converts a name in the published files, which predate `model.visual` and `model.language_model`."""
    name = re.sub(r"^model\.(?!visual\.|language_model\.)", "model.language_model.", stored)
    return f"model.{name}" if name.startswith("visual.") else name


class Qwen25VL(QwenFamily):
    label = "Qwen2.5-VL"

    @property
    def vision(self) -> VisionDims:
        vision = self.config.vision_config
        return replace(
            super().vision,
            has_gated_mlp=True,
            has_rms_norm=True,
            windowed_layers=vision.depth - len(vision.fullatt_block_indexes),
            window_size=vision.window_size // vision.patch_size,
        )

    def video_pieces(self, video: Piece, processed: Any, index: int) -> list[Piece]:
        """Keeps a video as one input, whose time positions are proportional to seconds."""
        time_step = self.config.vision_config.tokens_per_second * processed["second_per_grid_ts"][index]
        return [Piece(video.pixels, video.grid, float(time_step), is_video=True)]

    def weight_name(self, stored: str) -> str:
        return current_name(stored)

    def aligners(self, model: Any) -> list[nn.Module]:
        return [model.model.visual.merger]

    def tower_indices(self, tower: Any, grids: Tensor) -> dict[str, Any]:
        order, bounds = get_vision_window_index(grids, self.merge_size, tower.window_size, tower.patch_size)
        windows = {"window_index": order, "cu_window_seqlens": bounds, "max_window_seqlen": max_seqlen(bounds)}
        return super().tower_indices(tower, grids) | windows

    def run_tower(self, model: Any, pixels: Tensor, grids: list[Grid]) -> list[Tensor]:
        # `last_hidden_state` would not do, since the tower undoes its window order only after the merger.
        return [self.call_tower(model, pixels, grids, merger=JoinPatches(self.merge_size**2)).pooler_output]

    def engine_quirks(self, engine: str) -> EngineQuirks:
        quirks = self.common_quirks(engine)
        if engine == "vllm":
            return replace(quirks, shifts_text_after_video=True)
        return replace(quirks, tower_width_multiple=8)

    def vllm_inputs(self, image: VisionInput) -> ImageInputs:
        if image.grid[0] == 1:
            return super().vllm_inputs(image)
        seconds = image.time_step / self.config.vision_config.tokens_per_second
        metadata: dict[str, list[Any]] = {"video_grid_thw": [image.grid], "second_per_grid_ts": [seconds]}
        return ImageInputs("video", "pixel_values_videos", metadata)
