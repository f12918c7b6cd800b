"""Shared-prefix attention as two calls of variable-length flash attention, however many groups are packed.

In the first call, each prompt and each response attends to itself. In the second, all responses of a group attend to
their prompt, as one sequence of queries. The two results are merged by their log-sum-exps.

The second call's queries are one slice of the packed sequence, so that nothing of their size is gathered. The slice
includes the prompts that lie between responses. Those attend to one arbitrary key, and get a weight of zero.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from workers import fast_paths
from workers.device import Device
from workers.models.attention.flash_windows import GatheredCall
from workers.models.attention.packed import CAUSAL, GroupLengths, Mask, PackedLayout, join_lone_responses
from workers.models.attention.sequences import Sequences
from workers.models.delta_net.inputs import Recurrence
from workers.upload import upload

# The limit on the relative error in norm. Rounding in bf16 gives under 0.01, and a wrong mask or weight far more.
MAX_MISMATCH = 0.03
# These have sequences that cross the kernel's blocks, and empty ones.
_TEST_GROUPS: list[GroupLengths] = [(150, [1, 140, 0, 37]), (9, []), (3, [2, 2])]
_TEST_IMAGES = [[range(2, 9), range(60, 145)], [range(1, 8)], []]


@dataclass(frozen=True)
class PromptCall:
    """The kernel call in which responses attend to their prompts."""

    sequences: Sequences
    queries: slice  # From the first token of a response to the last.
    is_skipped: Tensor  # [queries] bool: the tokens between one group's responses and the next group's
    keys: Tensor  # [keys]: their indices in the packed sequence, all different

    @classmethod
    def of(cls, groups: Sequence[GroupLengths]) -> Self | None:
        """Returns the call, or None if no response feeds a token."""
        spans: list[tuple[range, range, bool]] = []  # The queries, their keys, and whether they are skipped.
        start = 0
        for prompt, responses in groups:
            first, end = start + prompt, start + prompt + sum(responses)
            if end > first:
                if spans:
                    last = spans[-1][0].stop
                    spans.append((range(last, first), range(last - 1, last), True))
                spans.append((range(first, end), range(start, first), False))
            start = end
        if not spans:
            return None
        queries, keys, is_skipped = zip(*spans, strict=True)
        lengths = list(map(len, queries))
        return cls(
            Sequences.of(lengths, list(map(len, keys)), is_causal=False),
            slice(queries[0].start, queries[-1].stop),
            torch.tensor(is_skipped).repeat_interleave(torch.tensor(lengths)),
            torch.cat([torch.arange(span.start, span.stop) for span in keys]),
        )

    def inputs(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return query[self.queries], key.index_select(0, self.keys), value.index_select(0, self.keys)


@dataclass(frozen=True)
class FlashLayout:
    """An `AttentionLayout` that computes shared-prefix attention with flash attention."""

    within: Sequences  # Each prompt and each response attends to itself.
    across: PromptCall | None = None
    windows: Mapping[int, int] = field(default_factory=dict)
    sliding: Mapping[int, GatheredCall] = field(default_factory=dict)  # By window. It replaces the two calls.
    images: Mapping[int | None, GatheredCall] = field(default_factory=dict)  # By window. It replaces their results.
    recurrence: Recurrence | None = None

    @classmethod
    def of(cls, groups: Sequence[GroupLengths], device: str, mask: Mask = CAUSAL) -> Self:
        groups = join_lone_responses(groups)
        lengths = [length for prompt, responses in groups for length in (prompt, *responses) if length]
        sliding = {window: GatheredCall.sliding(groups, window) for window in set(mask.windows.values())}
        images = {own: GatheredCall.of_images(groups, mask.images, own) for own in (None, *sliding) if any(mask.images)}
        within = Sequences.of(lengths, lengths, is_causal=True)
        return upload(cls(within, PromptCall.of(groups), mask.windows, sliding, images), device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if window := self.windows.get(layer):
            output = self.sliding[window].attend(query, key, value, scale)
        else:
            output = _Attention.apply(query.contiguous(), key.contiguous(), value.contiguous(), self, scale)
        if images := self.images.get(window):
            output = output.index_copy(0, images.queries, images.attend(query, key, value, scale))
        return output


class _Attention(torch.autograd.Function):
    """Runs the two kernel calls and merges them, with a backward pass.

    Given the merged output and log-sum-exp, the backward kernel returns the part of the gradient that is due to the
    keys of its call. PyTorch's public `varlen_attn` cannot be used, since it passes no gradient through the
    log-sum-exp.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, layout: FlashLayout, scale: float) -> Tensor:
        kernel = functools.partial(torch.ops.aten._flash_attention_forward, return_debug_mask=False, scale=scale)
        # The output is [tokens, heads, dim], and the log-sum-exp is fp32 [heads, tokens].
        output, lse, *ctx.dropout_state, _ = kernel(query, key, value, *layout.within.arguments)
        if across := layout.across:
            prompt_output, prompt_lse, *_ = kernel(*across.inputs(query, key, value), *across.sequences.arguments)
            own_lse, prompt_lse = lse[:, across.queries], prompt_lse.masked_fill_(across.is_skipped, -torch.inf)
            prompt_weight = (prompt_lse - own_lse).sigmoid_().to(output.dtype)
            output[across.queries].lerp_(prompt_output, prompt_weight.T[:, :, None])
            torch.logaddexp(own_lse, prompt_lse, out=own_lse)
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.layout, ctx.scale = layout, scale
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, output, lse), layout = ctx.saved_tensors, ctx.layout

        def kernel(sequences: Sequences, *tensors: Tensor) -> tuple[Tensor, ...]:
            tensors = tuple(tensor.contiguous() for tensor in tensors)
            backward = torch.ops.aten._flash_attention_backward
            return backward(*tensors, *sequences.arguments, *ctx.dropout_state, scale=ctx.scale)

        gradients = kernel(layout.within, gradient, query, key, value, output, lse)
        if across := layout.across:
            span = across.queries
            # Under an infinite log-sum-exp, every probability is zero, and so is every gradient.
            span_lse = lse[:, span].masked_fill(across.is_skipped, torch.inf)
            inputs = gradient[span], *across.inputs(query, key, value), output[span], span_lse
            query_gradient, *partial_gradients = kernel(across.sequences, *inputs)
            gradients[0][span].add_(query_gradient)
            # `index_add_` is slow and atomic in 16 bits.
            for total, partial in zip(gradients[1:], partial_gradients, strict=True):
                total.index_copy_(0, across.keys, partial.add_(total.index_select(0, across.keys)))
        return *gradients, None, None


def is_flash_usable(heads: int, kv_heads: int, dim: int, device: Device, has_mask: bool = False) -> bool:
    """Returns whether the device has flash attention, and it passed its check for heads of this shape.

    With `has_mask`, the check covers sliding windows and two-way attention within images.
    """
    name = f"flash attention ({heads} heads, {kv_heads} KV heads, width {dim}, {device.compute_dtype}"
    name += ", with windows)" if has_mask else ")"
    masks = [Mask(windows, _TEST_IMAGES) for windows in ({}, {0: 5})] if has_mask else [CAUSAL]

    def check() -> None:
        for mask in masks:
            check_against_sdpa(heads, kv_heads, dim, device.compute_dtype, device.kind, mask)

    return device.has_flash and fast_paths.is_usable(name, check)


@torch.inference_mode(False)
def check_against_sdpa(
    heads: int, kv_heads: int, dim: int, dtype: torch.dtype, device: str, mask: Mask = CAUSAL
) -> None:
    """Raises `Mismatch` if flash attention's output or gradients differ from those of SDPA in fp32."""
    tokens, generator = (
        sum(prompt + sum(responses) for prompt, responses in _TEST_GROUPS),
        torch.Generator().manual_seed(0),
    )
    *states, weights = (
        torch.randn(tokens, count, dim, generator=generator).to(device, dtype)
        for count in (heads, kv_heads, kv_heads, heads)
    )
    with torch.enable_grad():
        flash_inputs, fp32_inputs = (
            [tensor.to(precision, copy=True).requires_grad_() for tensor in states]
            for precision in (dtype, torch.float32)
        )
        flash, portable = FlashLayout.of(_TEST_GROUPS, device, mask), PackedLayout.of(_TEST_GROUPS, device, mask)
        actual = flash.attend(0, flash_inputs[0], flash_inputs[1], flash_inputs[2], dim**-0.5)
        expected = portable.attend(0, fp32_inputs[0], fp32_inputs[1], fp32_inputs[2], dim**-0.5)
        results = [
            (output.detach(), *torch.autograd.grad(output, inputs, weights.to(output.dtype)))
            for output, inputs in ((actual, flash_inputs), (expected, fp32_inputs))
        ]
    names = ("output", "query gradient", "key gradient", "value gradient")
    for name, fast, plain in zip(names, *results, strict=True):
        fast_paths.assert_close(fast, plain, MAX_MISMATCH, name)
