"""Stand-ins for parts of a decoder layer, with the same weights and fewer calls. Decoding is bound by those."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from workers.models.attention.packed import AttentionLayout
from workers.rollout.native.onednn import project


def fuse_for_inference(layers: Any) -> None:
    """They then compute in place, and have no gradient."""
    for layer in layers:
        layer.self_attn = FusedAttention(layer.self_attn)
        if not hasattr(layer.mlp, "experts"):
            layer.mlp = FusedMLP(layer.mlp)


class FusedAttention(nn.Module):
    """Queries and keys are normed and rotated as one tensor."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self._modules = self.parts = stock._modules
        self.layer_idx, self.dim, self.scale = stock.layer_idx, stock.head_dim, stock.scaling

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], layout: AttentionLayout, **_: Any
    ) -> tuple[Tensor, None]:
        """hidden_states and result: [1, tokens, hidden]; cos and sin: [1, tokens, dim]."""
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
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self._modules = self.parts = stock._modules

    def forward(self, hidden_states: Tensor) -> Tensor:
        """[1, tokens, hidden]."""
        parts, states = self.parts, hidden_states[0]
        gated = parts["act_fn"](project(parts["gate_proj"], states)).mul_(project(parts["up_proj"], states))
        return project(parts["down_proj"], gated)[None]
