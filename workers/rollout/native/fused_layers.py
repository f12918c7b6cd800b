"""Replacements for a decoder layer's attention and MLP that launch fewer kernels, which is what limits decoding."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from workers.models.attention.packed import AttentionLayout
from workers.rollout.native.onednn import project


def fuse_for_inference(layers: Any) -> None:
    """Replaces each layer's attention and dense MLP, and keeps their weights.

    The replacements compute in place, and have no gradient. Use it only for a family that sets `fuses_layers`, and
    after `fuse_norms`.
    """
    for layer in layers:
        layer.self_attn = FusedAttention(layer.self_attn)
        if not hasattr(layer.mlp, "experts"):
            layer.mlp = FusedMLP(layer.mlp)


class FusedAttention(nn.Module):
    """Attention that normalises and rotates the queries and the keys as one tensor."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self._modules = self.parts = stock._modules
        self.layer_idx, self.dim, self.scale = stock.layer_idx, stock.head_dim, stock.scaling

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], layout: AttentionLayout, **_: Any
    ) -> tuple[Tensor, None]:
        """Maps [1, tokens, hidden] to the same shape.

        The position embeddings are cos and sin, each [1, tokens, dim].
        """
        parts, states, dim = self.parts, hidden_states[0], self.dim
        query, key, value = (project(parts[name], states) for name in ("q_proj", "k_proj", "v_proj"))
        heads = [query.shape[1] // dim, key.shape[1] // dim]
        both = torch.cat([query, key], dim=1).view(len(states), -1, dim)
        if "q_norm" in parts:
            both = rms_norm(both, (dim,), eps=parts["q_norm"].eps)
            for part, name in zip(both.split(heads, dim=1), ("q_norm", "k_norm"), strict=True):
                part.mul_(parts[name].weight)
        cos, sin = (table.transpose(0, 1) for table in position_embeddings)
        first, second = both.chunk(2, dim=2)
        query, key = torch.cat([-second, first], dim=2).mul_(sin).addcmul_(both, cos).split(heads, dim=1)
        attended = layout.attend(self.layer_idx, query, key, value.view(key.shape), self.scale)
        return project(parts["o_proj"], attended.flatten(1))[None], None


class FusedMLP(nn.Module):
    """A gated MLP that multiplies in place."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self._modules = self.parts = stock._modules

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Maps [1, tokens, hidden] to the same shape."""
        parts, states = self.parts, hidden_states[0]
        gated = parts["act_fn"](project(parts["gate_proj"], states)).mul_(project(parts["up_proj"], states))
        return project(parts["down_proj"], gated)[None]
