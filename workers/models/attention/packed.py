"""Shared-prefix attention over a packed sequence. It is registered with Transformers, so no model is patched."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from workers.models.attention.arguments import check_arguments
from workers.models.delta_net.inputs import Recurrence
from workers.upload import upload

IMPLEMENTATION = "lookonce"
# The number of response queries per kernel call. It limits the size of the only attention mask that is built.
QUERY_BLOCK = 256

GroupLengths = tuple[int, Sequence[int]]  # A prompt's length, and how many tokens each response feeds to the model.


def join_lone_responses(groups: Sequence[GroupLengths]) -> list[GroupLengths]:
    """Makes a group's only response a part of its prompt, since one causal call then covers both."""
    return [
        (prompt + sum(responses), ()) if len(responses) == 1 else (prompt, responses) for prompt, responses in groups
    ]


def tokens_up_to(group: GroupLengths, span: range) -> Tensor:
    """Returns the indices, in a packed group, of the tokens that lead up to a span's end: [tokens]."""
    prompt_length, lengths = group
    if span.start < prompt_length:
        return torch.arange(span.stop)
    first = max(start for start in itertools.accumulate(lengths, initial=prompt_length) if start <= span.start)
    return torch.cat([torch.arange(prompt_length), torch.arange(first, span.stop)])


@dataclass(frozen=True)
class Mask:
    """How a decoder's attention differs from the plain causal kind."""

    # By layer: how many tokens a token sees, itself included. They are counted along its prompt and its response.
    windows: Mapping[int, int] = field(default_factory=dict)
    # For each group, or empty: the spans of its packed tokens in which a token also sees the later ones.
    images: Sequence[Sequence[range]] = ()


CAUSAL = Mask()


class AttentionLayout(Protocol):
    """Computes attention, and so decides which tokens of a packed sequence see which.

    It is an argument of the model's forward, so that activation checkpointing recomputes with the same layout.
    """

    @property
    def windows(self) -> Mapping[int, int]:
        """The sliding window that `attend` applies in each layer that has one."""

    @property
    def recurrence(self) -> Recurrence | None:
        """What gated delta nets call in place of `attend`. It is None if the model has none."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Returns [tokens, heads, dim], the shape of `query`. `key` and `value` are [tokens, kv heads, dim]."""


@dataclass(frozen=True)
class LayoutWrapper:
    """An `AttentionLayout` that does what another does, and is the base of those that add to it."""

    inner: AttentionLayout

    @property
    def windows(self) -> Mapping[int, int]:
        return self.inner.windows

    @property
    def recurrence(self) -> Recurrence | None:
        return self.inner.recurrence

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return self.inner.attend(layer, query, key, value, scale)


def _attend_by_layout(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float,
    layout: AttentionLayout,
    **arguments: Any,
) -> tuple[Tensor, None]:
    """Computes a decoder layer's attention with `layout`. Transformers calls this with [1, heads, tokens, dim]."""
    if arguments.get("sliding_window") == layout.windows.get(module.layer_idx):
        arguments.pop("sliding_window", None)
    check_arguments(module, is_causal=True, arguments=arguments | {"attention_mask": attention_mask})
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    return layout.attend(module.layer_idx, query, key, value, scaling)[None], None


AttentionInterface.register(IMPLEMENTATION, _attend_by_layout)


@dataclass(frozen=True)
class Segment:
    """One group's part of a packed sequence: its prompt, and then its responses end to end."""

    prompt_length: int
    padded: Tensor  # [responses, longest]: the indices of each response's tokens, counted from the prompt's end
    unpadded: Tensor  # [response tokens]: their indices in the flattened `padded`
    images: Sequence[range]  # The spans of the prompt in which a token also sees the later ones.
    response_images: Sequence[tuple[range, Tensor]]  # Such spans of the responses, each with its `tokens_up_to`.

    @classmethod
    def of(cls, prompt_length: int, response_lengths: Sequence[int], images: Sequence[range]) -> "Segment":
        lengths = torch.tensor(response_lengths, dtype=torch.long)
        steps = torch.arange(max(response_lengths, default=0))
        real = steps < lengths[:, None]
        # Padding points at token 0. It follows a response's real tokens, so causality hides it from them.
        padded = ((lengths.cumsum(0) - lengths)[:, None] + steps) * real
        in_prompt = [span for span in images if span.start < prompt_length]
        later = [(span, tokens_up_to((prompt_length, response_lengths), span)) for span in images[len(in_prompt) :]]
        return cls(prompt_length, padded, real.flatten().nonzero()[:, 0], in_prompt, later)

    def pad(self, states: Tensor) -> Tensor:
        """Gathers [response tokens, heads, dim] into [responses, heads, longest, dim]."""
        return states.index_select(0, self.padded.flatten()).unflatten(0, self.padded.shape).transpose(1, 2)


@dataclass(frozen=True)
class PackedLayout:
    """An `AttentionLayout` that needs only SDPA, and so runs on any device.

    A prompt attends to itself. A response attends to its prompt and to itself.
    """

    segments: tuple[Segment, ...]
    windows: Mapping[int, int]
    recurrence: Recurrence | None = None

    @classmethod
    def of(cls, groups: Sequence[GroupLengths], device: str, mask: Mask = CAUSAL) -> "PackedLayout":
        by_group = zip(join_lone_responses(groups), mask.images or [()] * len(groups), strict=True)
        return upload(cls(tuple(Segment.of(*group, images) for group, images in by_group), mask.windows), device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        sizes = [size for segment in self.segments for size in (segment.prompt_length, len(segment.unpadded))]
        pieces = list(zip(query.split(sizes), key.split(sizes), value.split(sizes), strict=True))
        outputs, window = [], self.windows.get(layer)
        for segment, prompt, responses in zip(self.segments, pieces[::2], pieces[1::2], strict=True):
            prompt_query, prompt_key, prompt_value = (states.transpose(0, 1)[None] for states in prompt)
            if segment.images or (window and window < segment.prompt_length):
                attended = attend_in_blocks(prompt_query, prompt_key, prompt_value, scale, window, segment.images)
            else:
                attended = scaled_dot_product_attention(
                    prompt_query, prompt_key, prompt_value, is_causal=True, scale=scale, enable_gqa=True
                )
            outputs.append(attended[0].transpose(0, 1))
            if len(segment.unpadded):
                response_query, response_key, response_value = map(segment.pad, responses)
                attended = attend_in_blocks(
                    response_query,
                    _prepend_prompt(prompt_key, response_key, window),
                    _prepend_prompt(prompt_value, response_value, window),
                    scale,
                    window,
                )
                outputs.append(attended.transpose(1, 2).flatten(0, 1).index_select(0, segment.unpadded))
            if segment.response_images:
                outputs[-1] = _redo_images(segment, prompt, responses, outputs[-1], scale, window)
        return torch.cat(outputs)


def _redo_images(
    segment: Segment,
    prompt: Sequence[Tensor],
    responses: Sequence[Tensor],
    causal: Tensor,
    scale: float,
    window: int | None,
) -> Tensor:
    """Returns the responses' causal result, [response tokens, heads, dim], with two-way attention in their images.

    `prompt` and `responses` each have the queries, keys and values of those tokens.
    """
    query, key, value = (torch.cat(parts).transpose(0, 1)[None] for parts in zip(prompt, responses, strict=True))
    output = causal.clone()
    for span, seen in segment.response_images:
        inputs = query[:, :, span.start : span.stop], key.index_select(2, seen), value.index_select(2, seen)
        attended = attend_in_blocks(*inputs, scale, window, [range(len(seen) - len(span), len(seen))])
        output[span.start - segment.prompt_length : span.stop - segment.prompt_length] = attended[0].transpose(0, 1)
    return output


def _prepend_prompt(prompt: Tensor, responses: Tensor, window: int | None) -> Tensor:
    """Puts the prompt's keys or values, [1, kv heads, prompt, dim], before those of each response."""
    visible = prompt[:, :, -window:] if window else prompt
    return torch.cat([visible.expand(len(responses), -1, -1, -1), responses], dim=2)


def attend_in_blocks(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, images: Sequence[range] = ()
) -> Tensor:
    """Computes attention for the last tokens of some sequences. It is causal, except within `images`.

    `query` and the result are [sequences, heads, length, dim]. `key` and `value` are [sequences, kv heads, earlier
    tokens + length, dim].
    """
    sequences, heads, length, dim = query.shape
    kv_heads, start = key.shape[1], key.shape[2] - length
    outputs = []
    for block in query.split(QUERY_BLOCK, dim=2):
        count = block.shape[2]
        own_images = [span for span in images if span.start < start + count and start < span.stop]
        first = max(0, start - window + 1) if window else 0
        end = max([start + count, *(span.stop for span in own_images)])
        visible = torch.ones(count, end - first, dtype=torch.bool, device=query.device).tril(start - first)
        for span in own_images:
            visible[max(0, span.start - start) : span.stop - start, : span.stop - first].fill_(True)
        if window:
            visible = visible.triu(start - first - window + 1)
        # Heads that share keys become further queries, since fused kernels take a mask or GQA, but not both.
        attended = scaled_dot_product_attention(
            block.reshape(sequences, kv_heads, -1, dim),
            key[:, :, first:end],
            value[:, :, first:end],
            attn_mask=visible.repeat(heads // kv_heads, 1),
            scale=scale,
        )
        outputs.append(attended.reshape(sequences, heads, count, dim))
        start += count
    return torch.cat(outputs, dim=2)
