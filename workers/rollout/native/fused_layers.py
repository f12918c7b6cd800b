"""A replacement for a decoder layer that launches fewer kernels, which is what limits decoding."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from workers.models.attention.packed import AttentionLayout
from workers.rollout.native.projection import Projection


class FusedLayer(nn.Module):
    """A Llama-style decoder layer for inference, with the stock layer's weights under the same names.

    q, k and v are one product, as are gate and up. Queries and keys are normalised and rotated as one tensor. Use it
    only for a family that sets `fuses_layers`, and after `fuse_norms`.
    """

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self._modules = stock._modules
        attention, mlp = stock.self_attn, stock.mlp
        self.index, self.dim, self.scale = attention.layer_idx, attention.head_dim, attention.scaling
        self.heads = [attention.q_proj.out_features // self.dim, attention.k_proj.out_features // self.dim]
        # Lists hide modules from `nn.Module`, which would register them a second time, and is slow to look them up.
        self.norms = [stock.input_layernorm, stock.post_attention_layernorm]
        self.head_norms = [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
        self.projections = [
            Projection(attention.q_proj, attention.k_proj, attention.v_proj),
            Projection(attention.o_proj),
        ]
        self.is_dense = not hasattr(mlp, "experts")
        if self.is_dense:
            self.projections += [Projection(mlp.gate_proj, mlp.up_proj), Projection(mlp.down_proj)]
        self.feed_forward = mlp.act_fn.forward if self.is_dense else mlp.__call__

    def forward(
        self, hidden_states: Tensor, *, position_embeddings: tuple[Tensor, Tensor], layout: AttentionLayout, **_: Any
    ) -> Tensor:
        """Maps [1, tokens, hidden] to the same shape. The position embeddings are cos and sin, [1, tokens, dim]."""
        residual, (qkv, output, *mlp) = hidden_states[0], self.projections
        projected = qkv(_normalised(residual, self.norms[0])).view(len(residual), -1, self.dim)
        both, value = projected.split_with_sizes([sum(self.heads), self.heads[1]], dim=1)
        query, key = self._rotated(both, *position_embeddings).split_with_sizes(self.heads, dim=1)
        residual = output(layout.attend(self.index, query, key, value, self.scale).flatten(1)).add_(residual)
        states = _normalised(residual, self.norms[1])
        if not self.is_dense:
            return self.feed_forward(states[None]).add_(residual)
        gate, up = mlp[0](states).chunk(2, dim=1)
        return mlp[1](self.feed_forward(gate).mul_(up)).add_(residual)[None]

    def _rotated(self, both: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Normalises and rotates the queries and keys, [tokens, heads + kv heads, dim]."""
        if self.head_norms:
            both = rms_norm(both, (self.dim,), eps=self.head_norms[0].eps)
            for part, norm in zip(both.split_with_sizes(self.heads, dim=1), self.head_norms, strict=True):
                part.mul_(norm.weight)
        first, second = both.chunk(2, dim=2)
        return torch.cat([-second, first], dim=2).mul_(sin.transpose(0, 1)).addcmul_(both, cos.transpose(0, 1))


def _normalised(states: Tensor, norm: nn.RMSNorm) -> Tensor:
    return torch.rms_norm(states, norm.normalized_shape, norm.weight, norm.eps)
