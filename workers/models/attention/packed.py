"""Shared-prefix attention over a packed sequence. It is registered with Transformers, so no model is patched."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from workers.models.attention.arguments import check_arguments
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


class AttentionLayout(Protocol):
    """Computes attention, and so decides which tokens of a packed sequence see which.

    It is an argument of the model's forward, so that activation checkpointing recomputes with the same layout.
    """

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Returns [tokens, heads, dim], the shape of `query`. `key` and `value` are [tokens, kv heads, dim]."""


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

    @classmethod
    def of(cls, prompt_length: int, response_lengths: Sequence[int]) -> "Segment":
        lengths = torch.tensor(response_lengths, dtype=torch.long)
        steps = torch.arange(max(response_lengths, default=0))
        real = steps < lengths[:, None]
        # Padding points at token 0. It follows a response's real tokens, so causality hides it from them.
        padded = ((lengths.cumsum(0) - lengths)[:, None] + steps) * real
        return cls(prompt_length, padded, real.flatten().nonzero()[:, 0])

    def pad(self, states: Tensor) -> Tensor:
        """Gathers [response tokens, heads, dim] into [responses, heads, longest, dim]."""
        return states.index_select(0, self.padded.flatten()).unflatten(0, self.padded.shape).transpose(1, 2)


@dataclass(frozen=True)
class PackedLayout:
    """An `AttentionLayout` that needs only SDPA, and so runs on any device.

    A prompt attends to itself. A response attends to its prompt and to itself.
    """

    segments: tuple[Segment, ...]

    @classmethod
    def of(cls, groups: Sequence[GroupLengths], device: str) -> "PackedLayout":
        return upload(cls(tuple(Segment.of(*group) for group in join_lone_responses(groups))), device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        sizes = [size for segment in self.segments for size in (segment.prompt_length, len(segment.unpadded))]
        pieces = list(zip(query.split(sizes), key.split(sizes), value.split(sizes), strict=True))
        outputs = []
        for segment, prompt, responses in zip(self.segments, pieces[::2], pieces[1::2], strict=True):
            prompt_query, prompt_key, prompt_value = (states.transpose(0, 1)[None] for states in prompt)
            attended = scaled_dot_product_attention(
                prompt_query, prompt_key, prompt_value, is_causal=True, scale=scale, enable_gqa=True
            )
            outputs.append(attended[0].transpose(0, 1))
            if len(segment.unpadded):
                response_query, response_key, response_value = map(segment.pad, responses)
                attended = _attend_after_prompt(
                    response_query,
                    _prepend_prompt(prompt_key, response_key),
                    _prepend_prompt(prompt_value, response_value),
                    scale,
                )
                outputs.append(attended.transpose(1, 2).flatten(0, 1).index_select(0, segment.unpadded))
        return torch.cat(outputs)


def _prepend_prompt(prompt: Tensor, responses: Tensor) -> Tensor:
    """Puts the prompt's keys or values, [1, kv heads, prompt, dim], before those of each response."""
    return torch.cat([prompt.expand(len(responses), -1, -1, -1), responses], dim=2)


def _attend_after_prompt(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Computes causal attention for responses whose keys and values start with their prompt's.

    `query` and the result are [responses, heads, length, dim]. `key` and `value` are [responses, kv heads, prompt +
    length, dim].
    """
    responses, heads, length, dim = query.shape
    kv_heads, seen = key.shape[1], key.shape[2] - length
    outputs = []
    for block in query.split(QUERY_BLOCK, dim=2):
        count = block.shape[2]
        visible = torch.ones(count, seen + count, dtype=torch.bool, device=query.device).tril(seen)
        seen += count
        # Heads that share keys become further queries, since fused kernels take a mask or GQA, but not both.
        attended = scaled_dot_product_attention(
            block.reshape(responses, kv_heads, -1, dim),
            key[:, :, :seen],
            value[:, :, :seen],
            attn_mask=visible.repeat(heads // kv_heads, 1),
            scale=scale,
        )
        outputs.append(attended.reshape(responses, heads, count, dim))
    return torch.cat(outputs, dim=2)
