"""Gives an engine the pixels of one `generate` call, and decides whether the host or the device normalises them."""

import torch
from torch import Tensor

from workers.rollout.servers.ipc_bucket import IpcBucket
from workers.rollout.servers.messages import GenerateRequest, ImageItem


class ImagePixels:
    """The pixels of all images in some requests.

    If all are normalised alike, the engine gets bytes, and must apply `device_normalization` itself.
    """

    def __init__(
        self, requests: list[GenerateRequest], pixels: IpcBucket, dtype: torch.dtype, on_device: bool = True
    ) -> None:
        """Maps the bucket. Without `on_device`, pixels are always normalised on the host."""
        normalizations = {image.normalization for request in requests for image in request.images}
        self.device_normalization = normalizations.pop() if on_device and len(normalizations) == 1 else None
        self._bytes = pixels.open() if pixels.shapes else {}
        self._dtype = dtype

    def pixels(self, image: ImageItem) -> Tensor:
        """Returns an image's pixels, [patches or tiles, ...], as bytes or normalised."""
        pixels = self._bytes[image.key]
        return pixels if self.device_normalization else image.normalization.apply(pixels, self._dtype)
