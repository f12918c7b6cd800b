"""Linear layers that read the same input, applied as one product."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from workers.device import Device
from workers.rollout.native.onednn import MAX_TOKENS, prepack, prepacked_linear


class Projection:
    """Applies layers to [tokens, inputs], and concatenates their outputs.

    That is one product after `join` or `prepack`, which need plain `nn.Linear` layers. Else each layer runs its own.
    """

    def __init__(self, *layers: Any) -> None:
        self.layers = layers
        self.joined: tuple[Tensor, Tensor | None] | None = None  # A weight and a bias.
        self.prepacked: tuple[Tensor, Tensor | None] | None = None

    def __call__(self, states: Tensor) -> Tensor:
        if self.prepacked and states.shape[0] <= MAX_TOKENS:
            return prepacked_linear(states, *self.prepacked)
        if self.joined:
            return linear(states, *self.joined)
        return _concatenated([layer(states) for layer in self.layers], dim=1)

    def join(self, device: Device) -> None:
        """Allocates one weight and one bias, and makes the layers' own parameters views of them."""
        widths, first = [layer.out_features for layer in self.layers], self.layers[0]
        weight = torch.empty(sum(widths), first.in_features, dtype=device.compute_dtype, device=device.kind)
        self.joined = weight, None if first.bias is None else weight.new_empty(sum(widths))
        for name, whole in zip(("weight", "bias"), self.joined, strict=True):
            if whole is not None:
                for layer, part in zip(self.layers, whole.split(widths), strict=True):
                    parameter: nn.Parameter = getattr(layer, name)
                    parameter.data = part

    def prepack(self) -> None:
        """Copies the layers' present weights into oneDNN's layout. They serve until `prepacked` is set to None."""
        bias = None if self.layers[0].bias is None else torch.cat([layer.bias for layer in self.layers])
        self.prepacked = prepack(_concatenated([layer.weight for layer in self.layers], dim=0)), bias


def _concatenated(tensors: list[Tensor], dim: int) -> Tensor:
    return torch.cat(tensors, dim) if len(tensors) > 1 else tensors[0]
