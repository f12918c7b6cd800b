"""What the Qwen families share: patch grids, M-RoPE, and mergers that sit inside the tower."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from conf.errors import Refusal
from workers.models.families.base import Family, Grid


class JoinPatches(nn.Module):
    """Stands in for a merger and keeps only its shape: [patches, width] -> [tokens, patches per token x width]."""

    def __init__(self, patches_per_token: int) -> None:
        super().__init__()
        self.patches_per_token = patches_per_token

    def forward(self, patches: Tensor) -> Tensor:
        return patches.reshape(len(patches) // self.patches_per_token, -1)


class QwenFamily(Family):
    @property
    def merge_size(self) -> int:
        return self.config.vision_config.spatial_merge_size

    def limit_pixels(self, processor: Any, min_pixels: int | None, max_pixels: int | None) -> None:
        one_token = (self.config.vision_config.patch_size * self.merge_size) ** 2
        if max_pixels and max_pixels < one_token:
            raise Refusal(f"data.max_pixels={max_pixels} is less than one image token. Make it at least {one_token}.")
        # Despite their names, both bounds are areas. A bound that the user set moves the other out of its way.
        size = processor.image_processor.size
        size["longest_edge"] = max_pixels or max(size["longest_edge"], min_pixels or 0)
        size["shortest_edge"] = min_pixels or min(size["shortest_edge"], size["longest_edge"])

    def vision_inputs(self, processed: Any) -> list[tuple[Tensor, Grid]]:
        grids = processed["image_grid_thw"]
        patches = processed["pixel_values"].split(grids.prod(dim=1).tolist())
        return list(zip(patches, map(tuple, grids.tolist()), strict=True))

    def positions(self, image_slots: Tensor, grids: list[Grid]) -> Tensor:
        """Text counts up on all three axes; an image spreads over height and width from where it starts."""
        pieces, start, remaining_grids = [], 0, iter(grids)
        kinds, lengths = image_slots.unique_consecutive(return_counts=True)
        for is_image, length in zip(kinds.tolist(), lengths.tolist(), strict=True):
            if is_image:
                frames, height, width = next(remaining_grids)
                shape = (frames, height // self.merge_size, width // self.merge_size)
                offsets = torch.stack(torch.unravel_index(torch.arange(length), shape))
            else:
                offsets = torch.arange(length).expand(3, -1)
            pieces.append(start + offsets)
            start += int(offsets.max()) + 1
        return torch.cat(pieces, dim=1)

    def tower(self, model: Any) -> nn.Module:
        return model.model.visual

    def align(self, model: Any, features: list[Tensor]) -> list[Tensor]:
        width = self.config.vision_config.hidden_size
        return [merger(tap.reshape(-1, width)) for merger, tap in zip(self.aligners(model), features, strict=True)]

    def call_tower(self, model: Any, pixels: Tensor, grids: list[Grid], **stand_ins: nn.Module) -> Any:
        """The stock forward, on a shallow copy with some children replaced. The model is left as it is."""
        tower = copy.copy(self.tower(model))
        tower._modules = {**tower._modules, **stand_ins}
        return tower(pixels, grid_thw=torch.tensor(grids, device=pixels.device))
