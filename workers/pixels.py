"""Normalizes uint8 pixels on the device that encodes them, so that they travel as bytes."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Normalization:
    """The mean and standard deviation of each channel, on the scale of 0 to 255."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @classmethod
    def of(cls, processor: Any) -> Self:
        """Reads an image or video processor's settings, and rounds them as it does."""
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
        scale = 1 / processor.rescale_factor if processor.do_rescale else 1.0
        return cls(*(tuple((torch.tensor(values).flatten() * scale).tolist()) for values in (mean, std)))

    def apply(self, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the normalised pixels in `dtype`.

        The input and the result are [patches or tiles, ...]. Within each patch or tile, the channel varies slowest.
        """
        mean, std = (
            torch.tensor(values)[:, None].to(pixels.device, non_blocking=True) for values in (self.mean, self.std)
        )
        by_channel = pixels.reshape(len(pixels), max(len(mean), len(std)), -1).to(torch.float32, copy=True)
        return by_channel.sub_(mean).div_(std).to(dtype).view(pixels.shape)
