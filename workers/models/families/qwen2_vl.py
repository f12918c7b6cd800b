"""Qwen2-VL, which is Qwen2.5-VL without windows in the tower, and with one time position for each pair of frames."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from workers.batch import VisionInput
from workers.models.engine_inputs import EngineQuirks, ImageInputs
from workers.models.families.base import Grid, Piece
from workers.models.families.dims import VisionDims
from workers.models.families.qwen import JoinPatches, QwenFamily
from workers.models.families.qwen2_5_vl import current_name


class Qwen2VL(QwenFamily):
    label = "Qwen2-VL"
    has_megatron_form = False

    @property
    def vision(self) -> VisionDims:
        vision = self.config.vision_config  # Its `hidden_size` is the decoder's.
        return VisionDims(
            layers=vision.depth,
            hidden_size=vision.embed_dim,
            heads=vision.num_heads,
            intermediate_size=int(vision.embed_dim * vision.mlp_ratio),
            patch_size=vision.patch_size,
            channels=vision.in_channels,
            frames_per_patch=vision.temporal_patch_size,
        )

    def video_pieces(self, video: Piece, processed: Any, index: int) -> list[Piece]:
        return [replace(video, is_video=True)]

    def box_extent(self, height: int, width: int) -> tuple[int, int]:
        return 1000, 1000

    def weight_name(self, stored: str) -> str:
        return current_name(stored)

    def aligners(self, model: Any) -> list[nn.Module]:
        return [model.model.visual.merger]

    def run_tower(self, model: Any, pixels: Tensor, grids: list[Grid]) -> list[Tensor]:
        return [self.call_tower(model, pixels, grids, merger=JoinPatches(self.merge_size**2)).pooler_output]

    def engine_quirks(self, engine: str) -> EngineQuirks | None:
        return EngineQuirks(shifts_text_after_video=True) if engine == "vllm" else None

    def vllm_inputs(self, image: VisionInput) -> ImageInputs:
        if image.grid[0] == 1:
            return super().vllm_inputs(image)
        return ImageInputs("video", "pixel_values_videos", {"video_grid_thw": [image.grid]})
