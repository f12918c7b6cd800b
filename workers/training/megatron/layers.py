"""Builds Megatron's decoder layers, with shared-prefix attention as their core attention."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec_for_backend
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from workers.models.attention.packed import AttentionLayout
from workers.models.families.dims import DeltaNetDims
from workers.models.rotary import rotate
from workers.models.routing import Routing
from workers.models.swiglu import joined_swiglu
from workers.training.megatron.experts import CompiledGroupedExperts, GroupedExperts
from workers.training.megatron.qwen3_5 import DeltaNet, GatedAttention, GatedSharedExpert

# Without Transformer Engine, Megatron 0.16 reads this name and never defines it.
vars(moe_utils).setdefault("te_general_gemm", None)


@dataclass(frozen=True)
class PackedBatchInfo:
    """The layout and the rotary tables, which Megatron passes to the core attention as `packed_seq_params`."""

    layout: AttentionLayout
    cos: Tensor  # [tokens, 1, rotated dim], from the family's own rotary embedding
    sin: Tensor
    compiles: bool
    qkv_format: str = "sbhd"

    def rotate(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """Applies the rotary embedding to two tensors of [tokens, heads, head dim], or to the start of each head."""
        if (width := self.cos.shape[-1]) < query.shape[-1]:
            new_query, new_key = self.rotate(query[..., :width], key[..., :width])
            return torch.cat([new_query, query[..., width:]], dim=-1), torch.cat([new_key, key[..., width:]], dim=-1)
        if self.compiles:
            return rotate(query, key, self.cos[:, 0], self.sin[:, 0])
        return self._rotate_eagerly(query), self._rotate_eagerly(key)

    def _rotate_eagerly(self, states: Tensor) -> Tensor:
        first, second = states.chunk(2, dim=-1)
        return states * self.cos + torch.cat([-second, first], dim=-1) * self.sin


class GroupAttention(nn.Module):
    """Megatron's core attention for packed groups: applies the rotary embedding and calls the `AttentionLayout`."""

    def __init__(self, config: Any, layer_number: int, **_: Any) -> None:
        super().__init__()
        self.index = layer_number - 1
        self.scale = config.kv_channels**-0.5

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **rest: Any) -> Tensor:
        """Maps [tokens, 1, heads, head dim] to [tokens, 1, heads x head dim]."""
        info: PackedBatchInfo = rest["packed_seq_params"]
        query, key = info.rotate(query.squeeze(1), key.squeeze(1))
        return info.layout.attend(self.index, query, key, value.squeeze(1), self.scale).flatten(1)[:, None]


class CompiledMLP(MLP):
    """Megatron's gated MLP without biases, with a compiled activation."""

    def forward(self, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
        """Maps [local tokens, 1, hidden] to the same shape."""
        gate_up, _bias = self.linear_fc1(hidden_states)
        return self.linear_fc2(joined_swiglu(gate_up.squeeze(1))[:, None])


class RMSNorm(nn.RMSNorm):
    """PyTorch's RMS norm with Megatron's constructor. Megatron's own wrapper refuses sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)


class ZeroCenteredRMSNorm(RMSNorm):
    """Multiplies by 1 + weight. It computes in fp32, since in 16 bits that sum would lose most of a small weight."""

    def forward(self, states: Tensor) -> Tensor:
        return rms_norm(states.float(), self.normalized_shape, 1 + self.weight.float(), self.eps).to(states.dtype)


@dataclass(frozen=True)
class RouterReplay:
    """Lets Megatron's router record or replay its choice of experts through a `Routing`."""

    routing: Routing
    layer: int

    def get_replay_topk(self, scores: Tensor, count: int, *_: Any) -> tuple[Tensor, Tensor]:
        experts = self.routing.choose(self.layer, scores.topk(count).indices)
        return scores.gather(1, experts), experts


class LayerBuilder:
    """Builds layers from Transformer Engine's modules, or else from Megatron's local ones."""

    def __init__(
        self, config: Any, delta_net: DeltaNetDims | None, use_transformer_engine: bool, compiles: bool
    ) -> None:
        self.config = config
        self.delta_net = delta_net
        self.compiles = compiles
        self.use_transformer_engine = use_transformer_engine
        self.provider: Any = LocalSpecProvider()
        self.norm: Any = ZeroCenteredRMSNorm if config.layernorm_zero_centered_gamma else RMSNorm
        if use_transformer_engine:
            from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

            self.provider = TESpecProvider()
            self.norm = self.provider.layer_norm(rms_norm=True)

    def final_norm(self) -> nn.Module:
        return self.norm(self.config, self.config.hidden_size, self.config.layernorm_epsilon)

    def layer(self, number_in_stage: int, hf_layer: Any, has_experts: bool) -> nn.Module:
        """Builds the decoder layer that stands for one of Transformers.

        Norms are not fused into the linear layers, so that tensors have the same names with and without Transformer
        Engine.
        """
        column, row = self.provider.column_parallel_linear(), self.provider.row_parallel_linear()
        mlp = ModuleSpec(MLP, submodules=MLPSubmodules(linear_fc1=column, linear_fc2=row))
        if has_experts:
            is_grouped, count = self.config.moe_grouped_gemm, self.config.num_moe_experts
            mlp = get_moe_module_spec_for_backend(self.provider, count, is_grouped and self.use_transformer_engine)
            if is_grouped and not self.use_transformer_engine:
                mlp.submodules.experts.module = CompiledGroupedExperts if self.compiles else GroupedExperts
            if self.config.moe_shared_expert_intermediate_size:
                shared = mlp.submodules.shared_experts
                shared.module, shared.params = GatedSharedExpert, {"output_gate": hf_layer.mlp.shared_expert_gate}
        submodules = TransformerLayerSubmodules(
            input_layernorm=self.norm,
            self_attention=self._attention(hf_layer),
            self_attn_bda=get_bias_dropout_add,
            pre_mlp_layernorm=self.norm,
            mlp=mlp,
            mlp_bda=get_bias_dropout_add,
        )
        layer = TransformerLayer(self.config, submodules, layer_number=number_in_stage + 1)
        if self.compiles and not has_experts and not self.config.bias_activation_fusion:
            layer.mlp.__class__ = CompiledMLP  # In the spec, Megatron would warn of a class that it does not know.
        return layer

    def _attention(self, hf_layer: Any) -> Any:
        """Returns the spec of a layer's attention, or of the gated delta net that it has instead."""
        if hasattr(hf_layer, "linear_attn"):
            options = {"dims": self.delta_net, "norm": hf_layer.linear_attn.norm, "provider": self.provider}
            return ModuleSpec(DeltaNet, options)
        head_norm = self.norm if self.config.qk_layernorm else IdentityOp
        submodules = SelfAttentionSubmodules(
            linear_qkv=self.provider.column_parallel_linear(),
            core_attention=GroupAttention,
            linear_proj=self.provider.row_parallel_linear(),
            q_layernorm=head_norm,
            k_layernorm=head_norm,
        )
        attention = GatedAttention if self.config.attention_output_gate else SelfAttention
        return ModuleSpec(attention, {"attn_mask_type": AttnMaskType.causal}, submodules)
