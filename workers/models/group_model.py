"""What the policy and the critic share: from token ids and pixels to hidden states, on the group path."""

import itertools
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from workers.batch import VisionInput
from workers.device import Device
from workers.models.attention import AttentionLayout
from workers.models.feature_cache import FeatureCache
from workers.models.packing import DecoderInput, PackedRow
from workers.models.source import ModelSource


class GroupModel(nn.Module):
    """A root module. A subclass's `forward` covers everything from the embedding to its per-token output."""

    def __init__(self, source: ModelSource, features: FeatureCache, device: Device) -> None:
        """The weights are still on the meta device. Whoever fills them sees to it that they compute in its type."""
        super().__init__()
        self.model = source.empty_model()
        self.config = source.config
        self.family = source.checkpoint.family
        self.features = features
        self.device = device
        # Under LoRA, a part that got no adapter is frozen whatever the config says.
        parts = self.family.parts(self.model)
        frozen = {part for part, weights in parts.items() if not any(weight.requires_grad for weight in weights)}
        # The parts up to the first that trains. They run without gradient, and only on images that are not cached.
        self.cached_parts = list(itertools.takewhile(frozen.__contains__, ("vision", "aligner")))
        if self.config.enable_gradient_checkpointing:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
            self.model.disable_input_require_grads()  # Only reentrant checkpointing needs that.
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """Switches activation checkpointing only. Dropout stays off, so that every pass gives the same numbers."""
        for module in self.modules():
            module.training = mode and isinstance(module, GradientCheckpointingLayer)
        return self

    def predicting_states(self, row: PackedRow) -> Tensor:
        """[response tokens, hidden]: the state before each response token."""
        return self.hidden_states(row.inputs, row.layout).index_select(0, row.predictors)

    def hidden_states(self, inputs: DecoderInput, layout: AttentionLayout) -> Tensor:
        """[tokens, hidden]."""
        embeddings = self.model.get_input_embeddings()(inputs.token_ids)
        deepstack: list[Tensor] = []
        if inputs.images:
            taps, used = self._embed_images(inputs.images), inputs.image_tokens
            image_embeddings, *deepstack = taps if used is None else [tap[used.start : used.stop] for tap in taps]
            embeddings = embeddings.index_put((inputs.image_slots,), image_embeddings)
        return self.family.run_decoder(self.model, embeddings, inputs.positions, inputs.image_slots, deepstack, layout)

    def _embed_images(self, images: Sequence[VisionInput]) -> list[Tensor]:
        """The embeddings, then each DeepStack tap's: [image tokens, hidden]."""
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

        key = f"{self.config.path} {self.cached_parts} {self.device.compute_dtype} {image.key}"
        return self.features.fetch(key, compute)

    def _run_tower(self, images: Sequence[VisionInput]) -> list[Tensor]:
        pixels = torch.from_numpy(np.concatenate([image.pixels.get() for image in images]))
        grids = [image.grid for image in images]
        return self.family.run_tower(self.model, pixels.to(self.device.kind, self.device.compute_dtype), grids)
