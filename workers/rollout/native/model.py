"""The native engine's copy of the model: its fused layers, and the memory of its weights."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from workers.models.attention.packed import AttentionLayout
from workers.models.feature_cache import FeatureCache
from workers.models.loading.builder import named_weights
from workers.models.norms import fuse_norms
from workers.models.packed_model import PackedModel
from workers.models.packing import DecoderInput
from workers.models.routing import RoutedLayout, Routing, follow_layouts
from workers.rollout.native.fused_layers import FusedLayer
from workers.rollout.native.onednn import can_prepack
from workers.rollout.native.projection import Projection
from workers.specs.model import ModelSpec


def prepacks(spec: ModelSpec) -> bool:
    """Returns whether the engine keeps a copy of the decoder's dense weights in oneDNN's layout.

    Under LoRA it does not, since the copy would be large next to the rest of the job.
    """
    return can_prepack(spec.device) and not spec.config.uses_lora


def joins_weights(spec: ModelSpec) -> bool:
    """Returns whether the engine stores q, k and v as one matrix, and gate and up, which rules out sharing them."""
    return spec.device.kind != "cpu" and not spec.config.uses_lora


class InferenceModel:
    """A model that starts without weights, and can drop them again."""

    def __init__(self, spec: ModelSpec, features: FeatureCache, reports_experts: bool) -> None:
        self.device, self.reports_experts = spec.device, reports_experts
        self.packed = PackedModel(spec.builder(), features, spec.device)
        self.family, model = self.packed.family, self.packed.model
        self.head = Projection(model.get_output_embeddings())
        self.vocabulary: int = self.head.layers[0].out_features
        layers, routers = self.family.layers(model)[1], self.family.routers(model)
        self.has_experts = bool(routers)
        if self.family.fuses_norms or self.family.fuses_layers:
            fuse_norms(layers)
        projections = []
        for index in range(len(layers) if self.family.fuses_layers else 0):
            layers[index] = fused = FusedLayer(layers[index])
            projections += fused.projections
            if index in routers:  # The hooks of the stock layer no longer run.
                follow_layouts(fused, routers[index], index)
        self._to_prepack = [*projections, self.head] if prepacks(spec) else []
        self._to_join = [own for own in projections if len(own.layers) > 1] if joins_weights(spec) else []
        self.weights = named_weights(model)
        self.shapes = {name: tuple(weight.shape) for name, weight in self.weights.items()}
        for weight in self.weights.values():
            torch.utils.swap_tensors(weight, nn.Parameter(self._empty_tensor(), requires_grad=False))
        self.packed.to(self.device.kind)

    @property
    def size(self) -> int:
        """The bytes of the weights while it generates."""
        packed = sum(layer.in_features * layer.out_features for own in self._to_prepack for layer in own.layers)
        return self.device.compute_dtype.itemsize * (sum(map(math.prod, self.shapes.values())) + packed)

    @torch.no_grad()
    def load(self, bucket: dict[str, Tensor]) -> None:
        """Takes new weights. On an accelerator, one that is still held is overwritten, so that CUDA graphs stay valid.

        Unless the engine joins weights, it adopts the others without a copy, and so may share them with the actor.
        """
        self.drop_prepacked()
        for projection in self._to_join:
            if not projection.joined:
                projection.join(self.device)
        for name, tensor in bucket.items():
            weight = self.weights[name]
            if weight.numel() and (self._to_join or self.device.kind != "cpu"):
                weight.copy_(tensor)
            else:
                # The tensor may be a view of a whole bucket, which would keep the joined weights a second time.
                weight.data = tensor.to(self.device.kind, self.device.compute_dtype, copy=bool(self._to_join))

    def drop_weights(self) -> None:
        self.drop_prepacked()
        for projection in self._to_join:
            projection.joined = None
        for weight in self.weights.values():
            weight.data = self._empty_tensor()

    def prepack(self) -> None:
        for projection in self._to_prepack:
            if not projection.prepacked:
                projection.prepack()

    def drop_prepacked(self) -> None:
        for projection in self._to_prepack:
            projection.prepacked = None

    def run(self, inputs: DecoderInput, layout: AttentionLayout) -> tuple[Tensor, Any]:
        """Returns the hidden states, and the experts that the tokens were routed to, or None if none are reported."""
        if not self.reports_experts:
            return self.packed.hidden_states(inputs, layout), None
        routing = Routing(given=None)
        hidden = self.packed.hidden_states(inputs, RoutedLayout(layout, routing))
        return hidden, routing.stacked(self.family.decoder.layers)

    def _empty_tensor(self) -> Tensor:
        return torch.empty(0, device=self.device.kind, dtype=self.device.compute_dtype)
