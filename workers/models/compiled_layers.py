"""Replacements for Transformers' attention and MLP modules, whose rotations and activations are compiled."""

from typing import Any

from torch import Tensor
from transformers.utils.generic import is_flash_attention_requested

from workers.models.attention.flash import FlashLayout
from workers.models.attention.packed import AttentionLayout
from workers.models.attention.sequences import Sequences
from workers.models.replacement import Replacement
from workers.models.rotary import rotate
from workers.models.swiglu import is_silu, swiglu


def compile_decoder_layers(layers: Any) -> None:
    """Replaces each layer's attention and dense MLP. Use it after `fuse_norms`, in a family with `fuses_layers`."""
    for layer in layers:
        layer.self_attn = CompiledAttention(layer.self_attn)
        _compile_mlp(layer)


def compile_tower_blocks(blocks: Any) -> None:
    """Replaces each block's attention and, if it is gated, its MLP. The blocks must be Qwen's."""
    for block in blocks:
        block.attn = CompiledTowerAttention(block.attn)
        _compile_mlp(block)


def _compile_mlp(layer: Any) -> None:
    if hasattr(layer.mlp, "gate_proj") and is_silu(layer.mlp.act_fn):
        layer.mlp = CompiledMLP(layer.mlp)


class CompiledAttention(Replacement):
    def forward(
        self: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], layout: AttentionLayout, **_: Any
    ) -> tuple[Tensor, None]:
        """Maps [1, tokens, hidden] to the same shape. The position embeddings are cos and sin, [1, tokens, dim]."""
        states, projections = hidden_states.squeeze(0), (self.q_proj, self.k_proj, self.v_proj)
        query, key, value = (project(states).unflatten(1, (-1, self.head_dim)) for project in projections)
        cos, sin = (table.squeeze(0) for table in position_embeddings)
        query, key = rotate(query, key, cos, sin, (self.q_norm, self.k_norm) if hasattr(self, "q_norm") else None)
        return self.o_proj(layout.attend(self.layer_idx, query, key, value, self.scaling).flatten(1))[None], None


class CompiledTowerAttention(Replacement):
    def forward(
        self: Any,
        hidden_states: Tensor,
        cu_seqlens: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        max_seqlen: int | None = None,
        **others: Any,
    ) -> Tensor:
        """Maps [patches, width] to the same shape. The position embeddings are cos and sin, [patches, dim]."""
        if not is_flash_attention_requested(self.config):
            return self.stock_class.forward(self, hidden_states, cu_seqlens, position_embeddings=position_embeddings)
        query, key, value = self.qkv(hidden_states).unflatten(1, (3, self.num_heads, -1)).unbind(1)
        longest = max_seqlen or len(query)
        layout = FlashLayout(Sequences(cu_seqlens, cu_seqlens, longest, longest, is_causal=False))
        return self.proj(layout.attend(0, *rotate(query, key, *position_embeddings), value, self.scaling).flatten(1))


class CompiledMLP(Replacement):
    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        """Maps [..., hidden] to the same shape."""
        states = hidden_states.flatten(0, -2)
        return self.down_proj(swiglu(self.gate_proj(states), self.up_proj(states))).view_as(hidden_states)
