"""Gives vLLM's gated delta net on a CPU its kernels, and lets it run in fp32."""

import delta_rule
import torch
from vllm import _cpu_ops
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention


def core(
    mixed_qkv: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    core_attn_out: torch.Tensor,
    layer_name: gdn_attention.LayerNameType,
) -> None:
    """vLLM's own entry point asserts bf16, for its kernels' sake."""
    context = gdn_attention.get_forward_context()
    layer = context.no_compile_layers[gdn_attention._resolve_layer_name(layer_name)]
    if context.attn_metadata and (metadata := context.attn_metadata[layer.prefix]).num_actual_tokens:
        gdn_attention._cpu_gdn_attention_nonspec(layer, metadata, mixed_qkv, b, a, core_attn_out)


def prefill(query, key, value, g, beta, initial_state, cu_seqlens, initial_state_indices, **options):
    assert options["use_qk_l2norm_in_kernel"] and not options["head_first"]
    return delta_rule.recur(query, key, value, g, beta, initial_state, initial_state_indices, cu_seqlens), None


gdn_attention.cpu_gdn_attention_core = core
torch.ops._C.causal_conv1d_update_cpu_vec = delta_rule.convolve_step
_cpu_ops.fused_gdn_gating_cpu = delta_rule.gates
_cpu_ops.fused_sigmoid_gating_delta_rule_update_cpu = delta_rule.step
_cpu_ops.chunk_gated_delta_rule_cpu = prefill
