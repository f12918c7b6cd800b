"""From pixels to the embeddings that fill a row's image slots."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workers.batch import VisionInput
from workers.device import Device
from workers.models.families import Family
from workers.models.feature_cache import FeatureCache
from workers.models.packing import DecoderInput
from workers.models.source import ModelSource


def cached_parts(model: Any, family: Family) -> list[str]:
    """The parts up to the first that trains. They run without gradient, and only on images that are not cached."""
    # Under LoRA, a part that got no adapter is frozen whatever the config says.
    parts = family.parts(model)
    frozen = {part for part, weights in parts.items() if not any(weight.requires_grad for weight in weights)}
    return list(itertools.takewhile(frozen.__contains__, ("vision", "aligner")))


class ImageEmbedder:
    def __init__(self, model: Any, source: ModelSource, features: FeatureCache, device: Device) -> None:
        """It uses the model's tower and aligner, and owns neither."""
        self.model = model
        self.path = source.config.path
        self.family = source.checkpoint.family
        self.features = features
        self.device = device
        self.cached_parts = cached_parts(model, self.family)

    def __call__(self, inputs: DecoderInput) -> list[Tensor]:
        """The embeddings, then each DeepStack tap's: [slots, hidden]."""
        taps, used = self._embed(inputs.images), inputs.image_tokens
        return taps if used is None else [tap[used.start : used.stop] for tap in taps]

    def _embed(self, images: Sequence[VisionInput]) -> list[Tensor]:
        if not self.cached_parts:
            return self.family.align(self.model, self._run_tower(images))
        per_image = [self._frozen_features(image) for image in images]
        features = [torch.cat([tap.to(self.device.kind) for tap in taps]) for taps in zip(*per_image, strict=True)]
        return features if "aligner" in self.cached_parts else self.family.align(self.model, features)

    def _frozen_features(self, image: VisionInput) -> list[Tensor]:
        """Everything up to the first part that trains. One image at a time, so a hit and a miss give the same bits."""

        @torch.no_grad()
        def compute() -> list[Tensor]:
            features = self._run_tower([image])
            return self.family.align(self.model, features) if "aligner" in self.cached_parts else features

        key = f"{self.path} {self.cached_parts} {self.device.compute_dtype} {image.key}"
        return self.features.fetch(key, compute)

    def _run_tower(self, images: Sequence[VisionInput]) -> list[Tensor]:
        pixels = torch.from_numpy(np.concatenate([image.pixels.get() for image in images]))
        grids = [image.grid for image in images]
        return self.family.run_tower(self.model, pixels.to(self.device.kind, self.device.compute_dtype), grids)
