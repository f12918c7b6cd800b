"""The code that the Qwen families share: patch grids, M-RoPE, and mergers that sit inside the vision tower."""

import copy
import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.utils.generic import is_flash_attention_requested
from transformers.vision_utils import get_vision_cu_seqlens, get_vision_position_ids

from conf.errors import ConfigError
from workers.batch import Prompt, VisionInput
from workers.models.compiled_layers import compile_tower_blocks
from workers.models.engine_inputs import EnginePrompt, EngineQuirks, ImageInputs
from workers.models.families.base import Family, Grid, Piece
from workers.models.families.dims import VisionDims
from workers.models.norms import fuse_norms
from workers.upload import upload


class JoinPatches(nn.Module):
    """Replaces a merger by its reshape alone, from [patches, width] to [tokens, patches per token x width]."""

    def __init__(self, patches_per_token: int) -> None:
        super().__init__()
        self.patches_per_token = patches_per_token

    def forward(self, patches: Tensor) -> Tensor:
        return patches.reshape(len(patches) // self.patches_per_token, -1)


class PatchProduct(nn.Module):
    """Replaces the convolution that embeds patches by one matrix product, since its kernel is a whole patch."""

    def __init__(self, convolution: nn.Module) -> None:
        super().__init__()
        self.weight: Any = convolution.weight
        self.bias: Any = convolution.bias

    def forward(self, patches: Tensor) -> Tensor:
        """Maps [patches, channels, frames, side, side] to [patches, width]."""
        return nn.functional.linear(patches.flatten(1), self.weight.flatten(1), self.bias)


def _has_fast_convolution(pixels: Tensor, grids: list[Grid]) -> bool:
    """Returns whether to keep the stock convolution, as a CPU does for small images.

    It is fast enough there, and rounds as plain Transformers does. AdamW would magnify the product's different
    rounding to about 1e-4 in the weights, at a learning rate of 1e-3.
    """
    return pixels.is_cpu and max(height * width for _, height, width in grids) <= 512


def _with_children(module: Any, **replacements: nn.Module) -> Any:
    """Returns a shallow copy of the module in which some children are replaced. The module itself is unchanged."""
    module = copy.copy(module)
    module._modules = {**module._modules, **replacements}
    return module


def area_limits(size: Any, min_pixels: float | None, max_pixels: float | None) -> tuple[Any, Any]:
    """Returns the limits on an image's area. One that is not given is the processor's, moved so as not to cross."""
    # Despite their names, both of the processor's bounds are areas.
    most = max_pixels or max(size["longest_edge"], min_pixels or 0)
    return min_pixels or min(size["shortest_edge"], most), most


def max_seqlen(bounds: Tensor) -> int:
    """Returns the length of the longest sequence, given the sequences' cumulative lengths."""
    return int(bounds.diff().max())


class QwenFamily(Family):
    """The base class of Qwen's vision-language models, and of GLM-4.1V."""

    tower_path = "model.visual"
    control_tokens = r"<\|(im_start|im_end|endoftext|vision_(start|end|pad)|image_pad|video_pad)\|>"
    reads_video = True
    has_dynamic_resolution = True
    has_megatron_form = True
    fuses_norms = True
    fuses_layers = True

    @property
    def vision(self) -> VisionDims:
        vision = self.config.vision_config
        return VisionDims(
            layers=vision.depth,
            hidden_size=vision.hidden_size,
            heads=vision.num_heads,
            intermediate_size=vision.intermediate_size,
            patch_size=vision.patch_size,
            channels=vision.in_channels,
            frames_per_patch=vision.temporal_patch_size,
        )

    @property
    def merge_size(self) -> int:
        return self.config.vision_config.spatial_merge_size

    def check_max_pixels(self, max_pixels: int | None) -> None:
        one_token = (self.vision.patch_size * self.merge_size) ** 2
        if max_pixels and max_pixels < one_token:
            raise ConfigError(
                f"data.max_pixels={max_pixels} is less than one image token. Make it at least {one_token}."
            )

    def limit_pixels(self, processor: Any, min_pixels: int | None, max_pixels: int | None) -> None:
        self.check_max_pixels(max_pixels)
        size = processor.image_processor.size
        size["shortest_edge"], size["longest_edge"] = area_limits(size, min_pixels, max_pixels)

    def resized(
        self, processor: Any, height: int, width: int, min_pixels: float | None = None, max_pixels: float | None = None
    ) -> tuple[int, int]:
        limits = area_limits(processor.image_processor.size, min_pixels, max_pixels)
        return smart_resize(height, width, self.vision.patch_size * self.merge_size, *limits)

    @abstractmethod
    def video_pieces(self, video: Piece, processed: Any, index: int) -> list[Piece]:
        """Splits the prompt's video number `index` into the tower's inputs, and lays them out in time."""

    def vision_inputs(self, processed: Any, modalities: list[str]) -> list[Piece]:
        def split(pixels_name: str, grids_name: str) -> list[Piece]:
            grids = processed[grids_name].tolist() if grids_name in processed else []
            patches = processed[pixels_name].split(list(map(math.prod, grids))) if grids else []
            return [Piece(pixels, tuple(grid)) for pixels, grid in zip(patches, grids, strict=True)]

        videos = enumerate(split("pixel_values_videos", "video_grid_thw"))
        remaining = {
            "image": ([image] for image in split("pixel_values", "image_grid_thw")),
            "video": (self.video_pieces(video, processed, index) for index, video in videos),
        }
        return [piece for modality in modalities for piece in next(remaining[modality])]

    def positions(self, image_mask: Tensor, pieces: list[Piece]) -> Tensor:
        """Returns M-RoPE positions, [3, tokens].

        Text counts up on all three axes. An image spreads over time, height and width from the position where it
        starts.
        """
        spans, start, remaining = [], 0, iter(pieces)
        is_image_by_span, lengths = image_mask.unique_consecutive(return_counts=True)
        for is_image, length in zip(is_image_by_span.tolist(), lengths.tolist(), strict=True):
            if is_image:
                piece = next(remaining)
                frames, height, width = piece.grid
                shape = (frames, height // self.merge_size, width // self.merge_size)
                offsets = torch.stack(torch.unravel_index(torch.arange(length), shape))
                offsets[0] = (offsets[0] * piece.time_step).long()
            else:
                offsets = torch.arange(length).expand(3, -1)
            spans.append(start + offsets)
            start += int(offsets[1:].max()) + 1  # As in Transformers, the time axis does not shift what follows.
        return torch.cat(spans, dim=1)

    def layers(self, model: Any) -> tuple[nn.ModuleList, nn.ModuleList]:
        return model.model.visual.blocks, model.model.language_model.layers

    def compile_tower(self, model: Any) -> None:
        blocks = self.layers(model)[0]
        fuse_norms(blocks)
        compile_tower_blocks(blocks)

    def blank(self) -> Piece:
        pixels = torch.zeros(self.merge_size**2, self.vision.values_per_patch, dtype=torch.uint8)
        return Piece(pixels, (1, self.merge_size, self.merge_size))

    def align(self, model: Any, features: list[Tensor]) -> list[Tensor]:
        width = self.vision.hidden_size
        return [
            merger(feature.reshape(-1, width)) for merger, feature in zip(self.aligners(model), features, strict=True)
        ]

    def tower_indices(self, tower: Any, grids: Tensor) -> dict[str, Any]:
        """Computes on the host the indices that the tower would derive from `grids`, [images, 3].

        On the device, that would take several synchronisations.
        """
        bounds, positions = get_vision_cu_seqlens(grids), get_vision_position_ids(grids, self.merge_size)
        return {"position_ids": positions, "cu_seqlens": bounds, "max_seqlen": max_seqlen(bounds)}

    def call_tower(self, model: Any, pixels: Tensor, grids: list[Grid], **replacements: nn.Module) -> Any:
        """Runs the tower's own forward, with some of its children replaced."""
        tower: Any = self.tower(model)
        if not _has_fast_convolution(pixels, grids):
            replacements["patch_embed"] = _with_children(tower.patch_embed, proj=PatchProduct(tower.patch_embed.proj))
        tower, grid_thw = _with_children(tower, **replacements), torch.tensor(grids)
        indices = self.tower_indices(tower, grid_thw)
        # Without flash attention, each block reads the bounds on the host.
        has_flash = is_flash_attention_requested(tower.config)
        indices |= upload(
            {name: indices[name] for name in indices if has_flash or "seqlens" not in name}, pixels.device.type
        )
        return tower(pixels, grid_thw=grid_thw, **indices)

    def common_quirks(self, engine: str) -> EngineQuirks:
        """Returns the differences from Transformers that the engine has in all of Qwen's models."""
        if engine == "vllm":
            return EngineQuirks()
        # SGLang takes every Qwen's weights under the names in Qwen2.5-VL's published files, and that model's only so.
        renamed = {f"{self.tower_path}.": "visual.", f"{self.decoder_path}.": "model."}
        return EngineQuirks(renamed_prefixes=renamed, tower_path="visual")

    def engine_prompt(self, engine: str, prompt: Prompt) -> EnginePrompt:
        token_ids = prompt.token_ids.tolist()
        if engine == "vllm":
            return EnginePrompt(token_ids, list(map(self.vllm_inputs, prompt.images)))
        # SGLang gets each frame of a video's grid as an image, since its Qwen2.5-VL would attend across frames. It
        # would then derive the positions of images, so it is given the video's.
        image_id, video_id = self.config.image_token_id, self.config.video_token_id
        positions = prompt.positions.tolist() if video_id in token_ids else None
        token_ids = [image_id if token == video_id else token for token in token_ids]
        return EnginePrompt(token_ids, [_frames_as_images(image.grid) for image in prompt.images], positions)

    def vllm_inputs(self, image: VisionInput) -> ImageInputs:
        """Describes one of the tower's inputs to vLLM. A part of a video with one frame in its grid is an image."""
        return _frames_as_images(image.grid)


def _frames_as_images(grid: Grid) -> ImageInputs:
    frames, height, width = grid
    return ImageInputs("image", "pixel_values", {"image_grid_thw": [(1, height, width)] * frames})
