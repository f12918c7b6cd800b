"""Gives an engine the pixels of one group, as bytes or normalised on the host."""

import torch
from torch import Tensor

from workers.rollout.servers.messages import GenerateRequest


def image_pixels(group: GenerateRequest, dtype: torch.dtype, as_bytes: bool) -> list[Tensor]:
    """Returns each image's pixels, [patches or tiles, ...]. As bytes they keep the group's bucket mapped."""
    by_key = group.pixels.open() if group.pixels else {}
    if as_bytes:
        return [by_key[image.key] for image in group.images]
    return [image.normalization.apply(by_key[image.key], dtype) for image in group.images]
