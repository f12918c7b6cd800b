"""What the policy and the critic share: from token ids and pixels to hidden states, on the group path."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from conf.schema import ModelConfig
from workers.batch import VisionInput
from workers.models.attention import AttentionLayout
from workers.models.families import FAMILIES
from workers.models.feature_cache import FeatureCache
from workers.models.packing import DecoderInput, PackedRow


class GroupModel(nn.Module):
    """A root module. A subclass's `forward` covers everything from the embedding to its per-token output."""

    def __init__(self, model: Any, config: ModelConfig, features: FeatureCache) -> None:
        """Models that share `features` must have the same parts frozen."""
        super().__init__()
        self.model = model
        self.config = config
        self.features = features
        self.family = FAMILIES[model.config.model_type](model.config)
        for part, weights in self.family.parts(model).items():
            for weight in weights:
                weight.requires_grad_(part not in config.freeze)
        if config.enable_gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
            model.disable_input_require_grads()  # Only reentrant checkpointing needs that.
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.model.device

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
            image_embeddings, *deepstack = self._embed_images(inputs.images)
            embeddings = embeddings.index_put((inputs.image_slots,), image_embeddings.to(embeddings.dtype))
        return self.family.run_decoder(self.model, embeddings, inputs.positions, inputs.image_slots, deepstack, layout)

    def _embed_images(self, images: Sequence[VisionInput]) -> list[Tensor]:
        """The embeddings, then each DeepStack tap's: [image tokens, hidden]."""
        if "vision" not in self.config.freeze:
            return self.family.align(self.model, self._run_tower(images))
        per_image = [self._frozen_features(image) for image in images]
        features = [torch.cat([tap.to(self.device) for tap in taps]) for taps in zip(*per_image, strict=True)]
        return features if "aligner" in self.config.freeze else self.family.align(self.model, features)

    def _frozen_features(self, image: VisionInput) -> list[Tensor]:
        """Everything up to the first part that trains. One image at a time, so a hit and a miss give the same bits."""

        @torch.no_grad()
        def compute() -> list[Tensor]:
            features = self._run_tower([image])
            return self.family.align(self.model, features) if "aligner" in self.config.freeze else features

        return self.features.fetch(f"{self.config.path} {image.key}", compute)

    def _run_tower(self, images: Sequence[VisionInput]) -> list[Tensor]:
        pixels = torch.from_numpy(np.concatenate([image.pixels.get() for image in images]))
        grids = [image.grid for image in images]
        return self.family.run_tower(self.model, pixels.to(self.device, self.model.dtype), grids)
