"""The pixels of one call to an engine, and where they are normalised."""

import torch
from torch import Tensor

from workers.rollout.servers.ipc_bucket import IpcBucket
from workers.rollout.servers.messages import GenerateRequest, ImageItem


class ImageCache:
    def __init__(
        self, requests: list[GenerateRequest], pixels: IpcBucket, dtype: torch.dtype, on_device: bool = True
    ) -> None:
        """If all pictures are normalised alike, the engine gets bytes, and must apply `left_to_device` itself."""
        kinds = {picture.normalization for request in requests for picture in request.images}
        self.left_to_device = kinds.pop() if on_device and len(kinds) == 1 else None
        self._bytes = pixels.open() if pixels.shapes else {}
        self._dtype = dtype

    def pixels(self, picture: ImageItem) -> Tensor:
        """[patches or tiles, ...]"""
        own = self._bytes[picture.key]
        return own if self.left_to_device else picture.normalization.apply(own, self._dtype)
