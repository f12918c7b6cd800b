"""vLLM's C++ CPU kernels in plain PyTorch. A `slot` is a request's row in the runner's persistent tables."""

import torch
from torch.nn.functional import scaled_dot_product_attention, silu
from vllm import _cpu_ops


def library_call(function):
    setattr(torch.ops._C, function.__name__, function)


def kernel(function):
    assert hasattr(_cpu_ops, function.__name__), function.__name__
    setattr(_cpu_ops, function.__name__, function)


def spans(slots, starts):
    """Returns each request's index in the batch, its slot, and the start and end of its tokens."""
    bounds = starts.tolist()
    return [(index, slot, bounds[index], bounds[index + 1]) for index, slot in enumerate(slots.tolist())]


@kernel
def gather_block_table_cpu(table, out, slots, block_counts, padded):
    for index, slot in enumerate(slots.tolist()):
        out[index, : block_counts[slot]] = table[slot, : block_counts[slot]]


@kernel
def compute_slot_mapping_cpu(table, out, slots, starts, positions, block_size, is_enabled, padding):
    out.fill_(padding)
    for _, slot, start, end in spans(slots, starts) if is_enabled else ():
        request_positions = positions[start:end]
        out[start:end] = (
            table[slot, request_positions // block_size].long() * block_size + request_positions % block_size
        )


@kernel
def prepare_prefill_inputs_cpu(out, next_tokens, slots, starts, all_tokens, prefill_lengths, computed):
    for _, slot, start, end in spans(slots, starts):
        done, length = int(computed[slot]), int(prefill_lengths[slot])
        if done < length:
            stop = done + end - start
            out[start:end] = all_tokens[slot, done:stop]
            next_tokens[..., slot] = all_tokens[slot, stop] if stop < length else 0


@kernel
def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    lengths[len(slots) :] = 0
    for index, slot, start, end in spans(slots, starts):
        lengths[index] = computed[slot] + end - start
        positions[start:end] = computed[slot] + torch.arange(end - start)


@kernel
def prepare_mrope_positions_cpu(out, prefill_positions, deltas, slots, starts, prefill_lengths, computed):
    axes = len(out)
    for _, slot, start, end in spans(slots, starts):
        indices = int(computed[slot]) + torch.arange(end - start)
        if computed[slot] < prefill_lengths[slot]:
            out[:, start:end] = prefill_positions[slot * axes : (slot + 1) * axes, indices]
        else:
            out[:, start:end] = indices + deltas[slot]


@kernel
def combine_sampled_and_draft_tokens_cpu(out, slots, last, starts, lengths, prefill_lengths, drafts, sums, count, new):
    assert count == len(slots) and new == 1, "no speculative decoding"
    for index, slot, _, end in spans(slots, starts):
        if lengths[index] > prefill_lengths[slot]:
            out[end - 1] = int(last[slot])
    return starts[1 : count + 1].long() - 1


@kernel
def post_update_cpu(slots, computed, last, token_counts, sampled, sampled_counts, rejected, starts, all_tokens, totals):
    for index, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        for token in sampled[index, : sampled_counts[index]].tolist():
            last[slot] = all_tokens[slot, int(totals[slot])] = token
            totals[slot] += 1
            if token_counts is not None:
                token_counts[slot, token] += 1
        computed[slot] += (0 if starts is None else starts[index + 1] - starts[index]) - rejected[index]


@kernel
def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, applies_temperature, is_drafting, in_float64):
    tokens = []
    for row, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=True):
        if temperature := float(temperatures[slot]):
            generator = torch.Generator().manual_seed(hash((int(seeds[slot]), position)) % 2**63)
            noise = torch.empty(len(row), dtype=torch.float64).exponential_(generator=generator)
            row = (row / temperature if applies_temperature else row) - noise.log()
        tokens.append(row.argmax())
    return torch.stack(tokens)


@kernel
def cpu_attn_get_scheduler_metadata(**_):
    return None


@kernel
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, cache_indices, isa, **_):
    block_size, is_real = key_cache.shape[2], cache_indices >= 0
    for states, cache in ((key, key_cache), (value, value_cache)):
        cache[cache_indices[is_real] // block_size, :, cache_indices[is_real] % block_size] = states[
            : len(cache_indices)
        ][is_real]


@kernel
def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **rest):
    """Computes paged attention. `query` is [tokens, heads, dim], and a cache is [blocks, kv heads, block size, dim].

    In place of the scheduler's metadata, worker.py passes each request's spans of tokens that see each other both ways.
    """
    assert rest["causal"] and not rest["softcap"] and rest["alibi_slopes"] is None
    for index, length, start, end in spans(seq_lens, query_start_loc):
        blocks = block_table[index, : -(-length // key_cache.shape[2])].long()
        key, value = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        asked, asking = torch.arange(length), torch.arange(length - (end - start), length)[:, None]
        visible = asked <= asking
        if rest["sliding_window"] != -1:
            visible &= asked > asking - rest["sliding_window"]
        for first, last in (rest["scheduler_metadata"] or {}).get(index, ()):
            visible |= (first <= asked) & (asked <= last) & (first <= asking) & (asking <= last)
        # A block that has left the window may hold anything, and zero times NaN is NaN.
        key, value = (states.masked_fill(~visible.any(dim=0)[:, None], 0) for states in (key, value))
        output[start:end] = scaled_dot_product_attention(
            query[start:end].transpose(0, 1), key, value, visible, scale=rest["scale"], enable_gqa=True
        ).transpose(0, 1)


@library_call
def init_cpu_memory_env(nodes):
    pass


@library_call
def gelu_quick(out, hidden):
    out.copy_(hidden * (1.702 * hidden).sigmoid())


@library_call
def prepack_moe_weight(weight, out, isa):
    out.copy_(weight)


@library_call
def cpu_fused_moe(out, hidden, gates_and_ups, downs, bias, down_bias, weights, experts, skips_weights, activation, isa):
    """Runs the experts. `hidden` is [tokens, width], and `weights` and `experts` are [tokens, top k].

    The matrices arrive with their last axis flipped; worker.py says why.
    """
    assert bias is None and down_bias is None and not skips_weights and activation == "silu"
    total = torch.zeros_like(hidden)
    for expert, (gate_and_up, down) in enumerate(zip(gates_and_ups.flip(-1), downs.flip(-1), strict=True)):
        gate, up = (hidden @ gate_and_up.T).chunk(2, dim=-1)
        total += (silu(gate) * up) @ down.T * (weights * (experts == expert)).sum(dim=1, keepdim=True)
    out.copy_(total)
