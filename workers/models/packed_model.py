"""The base of the policy and the critic, which computes hidden states from packed token ids and images."""

import functools
from typing import Any, Self

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from workers.device import Device
from workers.models.attention.packed import AttentionLayout
from workers.models.compiled_layers import compile_decoder_layers
from workers.models.experts import COMPILED_IMPLEMENTATION, NPU_IMPLEMENTATION
from workers.models.feature_cache import FeatureCache
from workers.models.images import ImageEmbedder
from workers.models.layouts import LayoutMaker
from workers.models.loading.builder import ModelBuilder
from workers.models.norms import fuse_norms
from workers.models.packing import DecoderInput, PackedBatch
from workers.models.recomputation import enable_recomputation
from workers.models.routing import follow_layouts
from workers.models.swiglu import is_silu


class PackedModel(nn.Module):
    """The root module of a role. A subclass's `forward` covers everything from the embedding to its output."""

    def __init__(self, builder: ModelBuilder, features: FeatureCache, device: Device) -> None:
        """Builds the model on the meta device.

        The caller loads the weights, so that they compute in `device`'s dtype.
        """
        super().__init__()
        self.model = builder.empty_model()
        self.config = builder.config
        self.family = builder.pretrained.family
        self.device = device
        layers: Any = self.family.layers(self.model)[1]
        if (device.has_flash or device.compiles) and self.family.fuses_norms:  # A CPU has no fused norm to gain by.
            fuse_norms(layers)
        if device.compiles and self.family.fuses_layers:
            compile_decoder_layers(layers)
            if all(is_silu(layers[index].mlp.experts.act_fn) for index in self.family.routers(self.model)):
                self.family.set_experts_implementation(self.model, COMPILED_IMPLEMENTATION)
        if not device.has_grouped_mm:
            self.family.set_experts_implementation(self.model, NPU_IMPLEMENTATION)
        self.images = ImageEmbedder(self.model, builder, features, device)
        for index, router in self.family.routers(self.model).items():
            follow_layouts(layers[index], router, index)
        enable_recomputation(self.model, self.family, self.config)
        self.eval()

    @functools.cached_property
    def layouts(self) -> LayoutMaker:
        """Makes the decoder's layouts. The first read checks the kernels."""
        return LayoutMaker.checked(self.family.decoder, self.device, self.config.allows_flash)

    def train(self, mode: bool = True) -> Self:
        """Switches activation checkpointing only. Dropout stays off, so that every pass gives the same numbers."""
        for module in self.modules():
            module.training = mode and isinstance(module, GradientCheckpointingLayer)
        return self

    def predicting_states(self, packed: PackedBatch) -> Tensor:
        """Returns the hidden state that predicts each response token, [response tokens, hidden]."""
        return self.hidden_states(packed.inputs, packed.layout).index_select(0, packed.predictors)

    def hidden_states(self, inputs: DecoderInput, layout: AttentionLayout) -> Tensor:
        """Embeds the tokens and the images, runs the decoder, and returns [tokens, hidden]."""
        embeddings = self.model.get_input_embeddings()(inputs.token_ids)
        deepstack: list[Tensor] = []
        if inputs.images:
            image_embeddings, *deepstack = self.images(inputs)
            embeddings = embeddings.index_copy(0, inputs.image_indices, image_embeddings)
        return self.family.run_decoder(
            self.model, embeddings, inputs.positions, inputs.image_indices, deepstack, layout
        )
