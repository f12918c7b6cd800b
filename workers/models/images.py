"""Turns images into the embeddings of their image tokens."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from workers.batch import VisionInput
from workers.device import Device
from workers.models.attention.flash import is_flash_usable
from workers.models.attention.vision import FLASH_IMPLEMENTATION
from workers.models.families import Family
from workers.models.feature_cache import FeatureCache
from workers.models.loading.builder import ModelBuilder
from workers.models.packing import DecoderInput
from workers.upload import upload_concatenated


def cached_parts(model: Any, family: Family) -> list[str]:
    """Returns the parts whose output is cached: those of "vision" and "aligner" before the first that trains.

    They run without gradients, and only on images that are not in the cache.
    """
    # Under LoRA, a part that got no adapter is frozen whatever the config says.
    parts = family.parts(model)
    frozen = {part for part, weights in parts.items() if not any(weight.requires_grad for weight in weights)}
    return list(itertools.takewhile(frozen.__contains__, ("vision", "aligner")))


class ImageEmbedder:
    """Runs a model's vision tower and aligner, and caches the output of those that are frozen."""

    def __init__(self, model: Any, builder: ModelBuilder, features: FeatureCache, device: Device) -> None:
        """Keeps a reference to the model. This class is not an `nn.Module`, so it registers no parameters."""
        self.model = model
        self.path = builder.config.path
        self.family = builder.pretrained.family
        self.features = features
        self.device = device
        self.cached_parts = cached_parts(model, self.family)
        self.allows_flash = builder.config.allows_flash
        if device.compiles:
            self.family.compile_tower(model)

    @functools.cached_property
    def uses_flash(self) -> bool:
        """Whether the tower uses flash attention. The first read checks the kernel."""
        heads, width = self.family.vision.heads, self.family.vision.hidden_size
        return self.allows_flash and is_flash_usable(heads, heads, width // heads, self.device)

    def __call__(self, inputs: DecoderInput) -> list[Tensor]:
        """Returns the image tokens' embeddings and then their DeepStack features, each [image tokens, hidden]."""
        features, used = self._embed(inputs.images), inputs.image_tokens
        return features if used is None else [tensor[used.start : used.stop] for tensor in features]

    def _embed(self, images: Sequence[VisionInput]) -> list[Tensor]:
        if not self.cached_parts:
            return self.family.align(self.model, self._run_tower(images))
        per_image = self._frozen_features(images)
        features = [torch.cat(tensors) for tensors in zip(*per_image, strict=True)]
        return features if "aligner" in self.cached_parts else self.family.align(self.model, features)

    def _frozen_features(self, images: Sequence[VisionInput]) -> list[list[Tensor]]:
        """Returns each image's features from the frozen parts, and computes those that are not cached."""
        keys = [f"{self.path} {self.cached_parts} {self.device.compute_dtype} {image.key}" for image in images]
        missing = {key: image for key, image in zip(keys, images, strict=True) if key not in self.features}
        computed = {}
        # Rounding depends on what else is in a batch, so deterministic runs encode each image alone.
        if missing and self.uses_flash and not torch.are_deterministic_algorithms_enabled():
            computed = dict(zip(missing, self._compute_frozen(list(missing.values())), strict=True))

        def fetch(key: str, image: VisionInput) -> list[Tensor]:
            return self.features.fetch(key, lambda: computed.get(key) or self._compute_frozen([image])[0])

        return list(map(fetch, keys, images))

    @torch.no_grad()
    def _compute_frozen(self, images: Sequence[VisionInput]) -> list[list[Tensor]]:
        """Computes each image's features, in separate tensors so that the cache can free them one by one."""
        features = self._run_tower(images)
        if "aligner" in self.cached_parts:
            features = self.family.align(self.model, features)
        tokens = [self.family.tokens_in(image.grid) for image in images]
        copies = []
        for tensor in features:
            sizes = [len(tensor) * count // sum(tokens) for count in tokens]
            copies.append([tensor.new_empty(size, *tensor.shape[1:]) for size in sizes])
            torch.split_with_sizes_copy(tensor, sizes, out=copies[-1])  # With `out`, a GPU takes one kernel for all.
        return list(map(list, zip(*copies, strict=True)))

    def _run_tower(self, images: Sequence[VisionInput]) -> list[Tensor]:
        if self.uses_flash:
            self.family.set_tower_attention(self.model, FLASH_IMPLEMENTATION)
        normalized = []
        for normalization, same_normalization in itertools.groupby(images, lambda image: image.normalization):
            pixels = upload_concatenated([image.pixels.get() for image in same_normalization], self.device.kind)
            normalized.append(normalization.apply(pixels, self.device.compute_dtype))
        return self.family.run_tower(self.model, torch.cat(normalized), [image.grid for image in images])
