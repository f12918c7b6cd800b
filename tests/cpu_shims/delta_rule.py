"""A gated delta net's kernels in plain PyTorch, token by token, with the arguments of vLLM's and SGLang's.

`states` is the engine's pool, [slots, value heads, key dim, value dim], and is updated in place.
"""

import itertools

import torch
from torch.nn.functional import silu, softplus


def gates(A_log, a, b, dt_bias):
    """Returns the log of the decay and beta, each [1, tokens, value heads]."""
    return (-A_log.float().exp() * softplus(a.float() + dt_bias))[None], b.float().sigmoid()[None]


def recur(query, key, value, g, beta, states, slots, bounds):
    """Maps query, key and value, each [1, tokens, heads, dim], to the output, which has the value's shape."""

    def unit(vectors):
        vectors = vectors[0].float().repeat_interleave(value.shape[2] // key.shape[2], dim=1)
        return vectors * (vectors.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt()

    queries, keys, output = unit(query) * key.shape[-1] ** -0.5, unit(key), torch.zeros_like(value)
    for slot, (start, end) in zip(slots.tolist(), itertools.pairwise(bounds.tolist()), strict=True):
        state = states[slot].float()
        for token in range(start, end):
            state = state * g[0, token, :, None, None].exp()
            error = value[0, token] - torch.einsum("hk,hkv->hv", keys[token], state)
            state = state + keys[token, :, :, None] * (beta[0, token, :, None] * error)[:, None]
            output[0, token] = torch.einsum("hk,hkv->hv", queries[token], state)
        states[slot] = state
    return output


def step(A_log, dt_bias, q, k, v, a, b, initial_state_source, initial_state_indices, cu_seqlens, **options):
    """Decodes one token of each sequence, and returns [sequences, 1, value heads, value dim]."""
    assert options["use_qk_l2norm_in_kernel"]
    output = recur(q, k, v, *gates(A_log, a, b, dt_bias), initial_state_source, initial_state_indices, cu_seqlens)
    return output.transpose(0, 1)


def convolve_step(x, conv_state, weight, bias, activation, conv_state_indices, *_):
    """Convolves one token of each sequence, [sequences, channels]. The pool is [slots, channels, kernel size - 1]."""
    assert bias is None and activation == "silu"
    window = torch.cat([conv_state[conv_state_indices], x[:, :, None].to(conv_state.dtype)], dim=2)
    conv_state[conv_state_indices] = window[:, :, 1:]
    return silu((window * weight).sum(dim=2)).to(x.dtype)
