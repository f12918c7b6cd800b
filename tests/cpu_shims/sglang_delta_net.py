"""The kernels that SGLang's Qwen3.5 calls on a CPU, in plain PyTorch."""

import itertools

import delta_rule
import torch
from torch.nn.functional import conv1d, rms_norm, silu


def library_call(function):
    setattr(torch.ops.sgl_kernel, function.__name__, function)


torch.ops.sgl_kernel.fused_gdn_gating_cpu = delta_rule.gates
torch.ops.sgl_kernel.fused_sigmoid_gating_delta_rule_update_cpu = delta_rule.step
causal_conv1d_update_cpu = delta_rule.convolve_step


def chunk_gated_delta_rule_cpu(q, k, v, g, beta, initial_state, cu_seqlens, initial_state_indices, **options):
    assert options["use_qk_l2norm_in_kernel"] and not options["head_first"]
    return delta_rule.recur(q, k, v, g, beta, initial_state, initial_state_indices, cu_seqlens), None, None


def causal_conv1d_fn_cpu(x, weight, bias, *, conv_states, has_initial_state, cache_indices, query_start_loc, **options):
    """Convolves each sequence in `x`, [channels, tokens], after the inputs that its slot holds."""
    assert bias is None and options["activation"] == "silu"
    outputs = []
    spans = itertools.pairwise(query_start_loc.tolist())
    for slot, continues, (start, end) in zip(cache_indices.tolist(), has_initial_state.tolist(), spans, strict=True):
        before = conv_states[slot] if continues else torch.zeros_like(conv_states[slot])
        inputs = torch.cat([before.to(x.dtype), x[:, start:end]], dim=1)
        conv_states[slot] = inputs[:, end - start :]
        outputs.append(silu(conv1d(inputs, weight[:, None], groups=len(weight))))
    return torch.cat(outputs, dim=1)


@library_call
def fused_qkvzba_split_reshape_cat_contiguous_cpu(qkvz, ba, key_heads, value_heads, key_dim, value_dim):
    qkv, z = qkvz.split([2 * key_heads * key_dim + value_heads * value_dim, value_heads * value_dim], dim=1)
    return qkv, z.reshape(-1, value_heads, value_dim), *ba.chunk(2, dim=1)


@library_call
def fused_qk_gemma_rmsnorm_with_gate_cpu(query_and_gate, key, query_weight, key_weight, eps, head_dim, heads):
    query, gate = query_and_gate.reshape(-1, 2, head_dim).unbind(1)
    query = rms_norm(query, [head_dim], 1 + query_weight, eps)
    return query, rms_norm(key.reshape(-1, head_dim), [head_dim], 1 + key_weight, eps), gate.contiguous()


@library_call
def fused_sigmoid_mul_cpu(x, gate):
    x.mul_(gate.reshape(x.shape).sigmoid())


def gated_norm(norm, x, z):
    assert norm.norm_before_gate and norm.group_size is None and norm.activation in ("swish", "silu")
    return rms_norm(x, x.shape[-1:], norm.weight, norm.eps) * silu(z.reshape(x.shape))


def add_shared_expert(hidden, gate_weight, shared_output, output):
    """Adds the shared expert's gated output to the routed experts'. SGLang has only a Triton kernel for this."""
    output += (hidden @ gate_weight).sigmoid()[:, None] * shared_output
