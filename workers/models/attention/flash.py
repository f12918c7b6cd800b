"""Group attention as two calls of variable-length flash attention, whatever the row holds.

In one, each prompt and each response attends to itself. In the other, a group's responses attend to its prompt, as
one run of queries. Their log-sum-exps say how to mix the two.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from conf.errors import RunFailure
from workers.models.attention.packed import GroupLengths, PackedLayout

# In relative norm. bf16 alone gives under 0.01, and a wrong mask or weight far more.
MAX_MISMATCH = 0.03
# It has runs that cross the kernel's blocks, and empty ones.
_TRIAL_ROW: list[GroupLengths] = [(150, [1, 140, 0, 37]), (9, []), (3, [2, 2])]


@dataclass(frozen=True)
class Runs:
    """Run i of the queries attends to run i of the keys."""

    query_bounds: Tensor  # int32 [runs + 1]
    key_bounds: Tensor
    longest_query: int
    longest_key: int
    is_causal: bool

    @classmethod
    def of(cls, queries: list[int], keys: list[int], is_causal: bool, device: str) -> Self:
        query_bounds, key_bounds = (
            torch.tensor([0, *itertools.accumulate(own)], dtype=torch.int32, device=device) for own in (queries, keys)
        )
        return cls(query_bounds, key_bounds, max(queries), max(keys), is_causal)

    @property
    def arguments(self) -> tuple[Any, ...]:
        # Told of one query a run, the kernel would take a decoding path, whose log-sum-exps have another layout.
        longest = max(2, self.longest_query), max(2, self.longest_key)
        return self.query_bounds, self.key_bounds, *longest, 0.0, self.is_causal


@dataclass(frozen=True)
class FlashLayout:
    within: Runs
    across: Runs | None  # None if no response feeds a token.
    response_tokens: Tensor  # Places in the row.
    prompt_tokens: Tensor  # Those of the prompts that `across` reads.

    @classmethod
    def of(cls, groups: Sequence[GroupLengths], device: str) -> Self:
        runs = [length for prompt, responses in groups for length in (prompt, *responses) if length]
        of_prompts, of_responses, start = [], [], 0
        for prompt, responses in groups:
            end = start + prompt + sum(responses)
            if any(responses):
                of_prompts.append(torch.arange(start, start + prompt))
                of_responses.append(torch.arange(start + prompt, end))
            start = end
        within = Runs.of(runs, runs, True, device)
        if not of_prompts:
            return cls.unshared(within)
        across = Runs.of(list(map(len, of_responses)), list(map(len, of_prompts)), False, device)
        return cls(within, across, torch.cat(of_responses).to(device), torch.cat(of_prompts).to(device))

    @classmethod
    def unshared(cls, runs: Runs) -> Self:
        """A layout in which each run attends to itself alone."""
        return cls(runs, None, *torch.empty(2, 0, dtype=torch.long, device=runs.query_bounds.device))

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        check_against_portable(query.shape[1], *key.shape[1:], query.dtype, query.device.type)
        return _Attention.apply(query.contiguous(), key.contiguous(), value.contiguous(), self, scale)


class _Attention(torch.autograd.Function):
    """The backward kernel, given the merged output and log-sum-exp, yields its own keys' share of the gradient.

    PyTorch's public `varlen_attn` cannot be used, since it passes no gradient through the log-sum-exp.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, layout: FlashLayout, scale: float) -> Tensor:
        kernel = functools.partial(torch.ops.aten._flash_attention_forward, return_debug_mask=False, scale=scale)
        # [tokens, heads, dim], and fp32 [heads, tokens]
        output, sums, *ctx.dropout_state, _ = kernel(query, key, value, *layout.within.arguments)
        if layout.across:
            asking, asked = layout.response_tokens, layout.prompt_tokens
            of_prompt, prompt_sums, *_ = kernel(query[asking], key[asked], value[asked], *layout.across.arguments)
            merged = torch.logaddexp(sums[:, asking], prompt_sums)
            share = (prompt_sums - merged).exp().T[:, :, None]
            output.index_copy_(0, asking, output[asking].float().lerp_(of_prompt.float(), share).to(output.dtype))
            sums.index_copy_(1, asking, merged)
        ctx.save_for_backward(query, key, value, output, sums)
        ctx.layout, ctx.scale = layout, scale
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, output, sums), layout = ctx.saved_tensors, ctx.layout

        def kernel(runs: Runs, *tensors: Tensor) -> tuple[Tensor, ...]:
            tensors = tuple(tensor.contiguous() for tensor in tensors)
            backward = torch.ops.aten._flash_attention_backward
            return backward(*tensors, *runs.arguments, *ctx.dropout_state, scale=ctx.scale)

        gradients = kernel(layout.within, gradient, query, key, value, output, sums)
        if layout.across:
            asking, asked = layout.response_tokens, layout.prompt_tokens
            inputs = (gradient[asking], query[asking], key[asked], value[asked], output[asking], sums[:, asking])
            shares = kernel(layout.across, *inputs)
            for whole, places, share in zip(gradients, (asking, asked, asked), shares, strict=True):
                whole.index_copy_(0, places, whole[places] + share)  # `index_add_` is slow and atomic in 16 bits.
        return *gradients, None, None


@functools.cache
def check_against_portable(heads: int, kv_heads: int, dim: int, dtype: torch.dtype, device: str) -> None:
    """Once a process and shape of heads: the output and the three gradients, against SDPA in fp32."""
    tokens, chance = sum(prompt + sum(responses) for prompt, responses in _TRIAL_ROW), torch.Generator().manual_seed(0)
    *states, weights = (
        torch.randn(tokens, count, dim, generator=chance).to(device, dtype)
        for count in (heads, kv_heads, kv_heads, heads)
    )
    # Its own hooks, or a layer that is being checkpointed would take these tensors for its own.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        narrow, wide = ([own.to(kind, copy=True).requires_grad_() for own in states] for kind in (dtype, torch.float32))
        actual = _Attention.apply(*narrow, FlashLayout.of(_TRIAL_ROW, device), dim**-0.5)
        expected = PackedLayout.of(_TRIAL_ROW, device).attend(0, wide[0], wide[1], wide[2], dim**-0.5)
        results = [
            (output.detach(), *torch.autograd.grad(output, inputs, weights.to(output.dtype)))
            for output, inputs in ((actual, narrow), (expected, wide))
        ]
    names = ("output", "query gradient", "key gradient", "value gradient")
    for name, fast, portable in zip(names, *results, strict=True):
        if not (mismatch := float((fast - portable).norm() / portable.norm())) <= MAX_MISMATCH:
            raise RunFailure(
                f"Flash attention's {name} is {mismatch:.2g} from the portable path's in relative norm, and "
                f"{MAX_MISMATCH} is allowed. To go without it, set "
                "actor_rollout_ref.model.override_config.attn_implementation=sdpa, and likewise for a critic."
            )
