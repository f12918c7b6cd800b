"""GLM-4.1V, which has Qwen's patches and positions, and a tower that joins patches by a convolution."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from transformers.models.glm4v.image_processing_glm4v import smart_resize

from workers.models.engine_inputs import EngineQuirks
from workers.models.families.base import Grid, Piece
from workers.models.families.dims import VisionDims
from workers.models.families.qwen import QwenFamily, area_limits


class _PositionsOnDevice(nn.Module):
    """Wraps the tower's position embedding, which needs on the device the sizes that are otherwise read on the host."""

    def __init__(self, embeddings: nn.Module) -> None:
        super().__init__()
        self.embeddings = embeddings

    def forward(self, patches: Tensor, *indices: Tensor) -> Tensor:
        """Adds their positions' embeddings to patches, [patches, width]."""
        return self.embeddings(patches, *(tensor.to(patches.device, non_blocking=True) for tensor in indices))


class Glm4V(QwenFamily):
    label = "GLM-4.1V"
    # No token closes a turn. The next role's token ends a response, as the model's generation config says.
    control_tokens = (
        r"\[gMASK\]|<sop>|<\|(system|user|assistant|observation|endoftext|((begin|end)_of_)?(image|video))\|>"
    )
    has_megatron_form = False
    fuses_layers = False  # It rotates neighbouring pairs in half of each head, and has four norms in a layer.

    @property
    def vision(self) -> VisionDims:
        # The config's `intermediate_size` is the merger's.
        width = self.config.vision_config.out_hidden_size
        return replace(super().vision, intermediate_size=width, has_gated_mlp=True, has_rms_norm=True)

    def limit_pixels(self, processor: Any, min_pixels: int | None, max_pixels: int | None) -> None:
        self.check_max_pixels(max_pixels)
        size = processor.image_processor.size
        size["shortest_edge"], size["longest_edge"] = self._volume_limits(processor, min_pixels, max_pixels)

    def resized(
        self, processor: Any, height: int, width: int, min_pixels: float | None = None, max_pixels: float | None = None
    ) -> tuple[int, int]:
        frames, side = self.vision.frames_per_patch, self.vision.patch_size * self.merge_size
        limits = self._volume_limits(processor, min_pixels, max_pixels)
        return smart_resize(frames, height, width, frames, side, *limits)

    def _volume_limits(self, processor: Any, min_pixels: float | None, max_pixels: float | None) -> tuple[Any, Any]:
        """Returns the limits as the processor counts, for which an image is as many frames as a patch has."""
        frames = self.vision.frames_per_patch
        return area_limits(processor.image_processor.size, frames * (min_pixels or 0), frames * (max_pixels or 0))

    def video_pieces(self, video: Piece, processed: Any, index: int) -> list[Piece]:
        """Makes each pair of frames an input of its own. The processor writes it as an image, and then its time."""
        frames, height, width = video.grid
        return [Piece(pixels, (1, height, width), is_video=True) for pixels in video.pixels.chunk(frames)]

    def box_extent(self, height: int, width: int) -> tuple[int, int]:
        return 1000, 1000

    def aligners(self, model: Any) -> list[nn.Module]:
        return [model.model.visual.merger]

    def run_tower(self, model: Any, pixels: Tensor, grids: list[Grid]) -> list[Tensor]:
        embeddings = _PositionsOnDevice(model.model.visual.embeddings)
        return [self.call_tower(model, pixels, grids, embeddings=embeddings, merger=nn.Identity()).pooler_output]

    def align(self, model: Any, features: list[Tensor]) -> list[Tensor]:
        return [model.model.visual.merger(features[0])]

    def engine_quirks(self, engine: str) -> EngineQuirks | None:
        return EngineQuirks() if engine == "vllm" else None

    def engine_config(self, stored: dict[str, Any], stop_token: int) -> dict[str, Any]:
        config = super().engine_config(stored, stop_token)
        # Transformers always gives q, k and v a bias, and may not save the key.
        config.get("text_config", config)["attention_bias"] = True
        return config
