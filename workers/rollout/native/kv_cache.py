"""The native engine's KV cache, as attention layouts.

A prompt's keys and values are stored once for all its responses.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from workers.device import bmm_fp32
from workers.models.attention.packed import AttentionLayout

# Attention reads a response's cache up to the next multiple of this, so that its shapes seldom change.
GROWTH = 64


class PromptCache:
    """Collects the prompts' keys and values as they are prefilled, one micro-batch at a time."""

    def __init__(self) -> None:
        self.layers: dict[int, list[Tensor]] = defaultdict(list)  # Per prompt: [tokens, 2, kv heads, dim]


@dataclass(frozen=True)
class PrefillLayout:
    """An `AttentionLayout` that also stores the packed prompts' keys and values in a `PromptCache`."""

    packed: AttentionLayout
    lengths: list[int]  # The lengths of the packed prompts.
    cache: PromptCache

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self.cache.layers[layer] += torch.stack([key, value], dim=1).split(self.lengths)
        return self.packed.attend(layer, query, key, value, scale)


class LayerViews(NamedTuple):
    """Views of one layer's cache, in the shapes in which attention reads them."""

    states: Tensor  # [slots, 2, kv heads, window, dim]: the responses' keys and values
    prompt_keys: Tensor  # [kv heads x groups, dim, longest prompt]
    prompt_values: Tensor  # [kv heads x groups, longest prompt, dim]
    response_keys: Tensor  # [kv heads x slots, dim, window]
    response_values: Tensor  # [kv heads x slots, window, dim]


class DecodeLayout:
    """An `AttentionLayout` for one new token per response, which owns the KV cache of a decode batch.

    KV heads are the leading axis, so that a group's queries are adjacent. Until `revision` changes, `attend` runs the
    same kernels on the same memory, so a CUDA graph of it can be replayed.
    """

    def __init__(self, cache: PromptCache, group_size: int, max_tokens: int) -> None:
        """Moves the prompts out of `cache`, so that they are never held twice."""
        first = cache.layers[0]
        device, kv_heads = first[0].device, first[0].shape[2]
        lengths = torch.tensor([len(prompt) for prompt in first], device=device)
        self.group_size = group_size
        # Each running response has a decode slot. Its queries meet its prompt in a fixed grid [groups, group size], at
        # the index group x group size + sample.
        self.grid_indices = torch.arange(len(first) * group_size, device=device)  # [slots]
        padding = torch.arange(int(lengths.max()), device=device) >= lengths[:, None]
        self.bias = torch.where(padding, -math.inf, 0.0).repeat(kv_heads, 1, 1)  # [kv heads, groups, longest prompt]
        self.response_bias = torch.full((max_tokens,), -math.inf, device=device)  # It masks the unwritten tokens.
        self.write_index = torch.full((1,), -1, device=device)  # Where the next forward writes.
        self.prompts: list[Tensor] = []  # Per layer: [2, kv heads, groups, longest prompt, dim]
        self.responses: list[Tensor] = []  # Per layer: [2, kv heads, slots, max tokens, dim]
        for layer in range(len(cache.layers)):
            prompts = pad_sequence(cache.layers.pop(layer), batch_first=True).permute(2, 3, 0, 1, 4).contiguous()
            self.prompts.append(prompts)
            self.responses.append(prompts.new_empty(2, kv_heads, len(self.grid_indices), max_tokens, prompts.shape[4]))
        self.length = self.window = 0  # The response tokens that are written, and those that attention reads.
        self._rebuild_views()

    @property
    def tokens(self) -> int:
        """The number of tokens that the cache has memory for."""
        return self.bias.shape[1:].numel() + len(self.grid_indices) * len(self.response_bias)

    def advance(self) -> None:
        """Makes room for one more token per response. It is called before each forward pass."""
        self.response_bias[self.length].zero_()
        self.write_index += 1
        self.length += 1
        if self.length > self.window:
            for states in self.responses:
                states[:, :, :, self.window : self.window + GROWTH].zero_()  # A masked NaN would still spread.
            self.window = min(self.window + GROWTH, len(self.response_bias))
            self._rebuild_views()

    def keep(self, running: Tensor) -> None:
        """Drops the decode slots where `running`, [slots], is false, and the prompts that have no slot left."""
        kept = running.nonzero()[:, 0]
        grid_indices = self.grid_indices[kept]
        groups, renumbered = (grid_indices // self.group_size).unique(return_inverse=True)
        self.grid_indices = renumbered * self.group_size + grid_indices % self.group_size
        self.views: list[LayerViews] = []  # The old views would keep every layer's old memory alive.
        for layer, states in enumerate(self.responses):
            self.responses[layer] = states.new_empty(*states.shape[:2], len(kept), *states.shape[3:])
            self.responses[layer][:, :, :, : self.window] = states[:, :, :, : self.window].index_select(2, kept)
            if len(groups) < self.bias.shape[1]:
                self.prompts[layer] = self.prompts[layer].index_select(2, groups)
        self.bias = self.bias.index_select(1, groups)
        self._rebuild_views()

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        views, (slots, kv_heads, dim) = self.views[layer], key.shape
        views.states.index_copy_(3, self.write_index, torch.stack([key, value], dim=1).unsqueeze(3))
        # [kv heads x slots, heads per kv head, dim]
        query = query.view(slots, kv_heads, -1, dim).transpose(0, 1).reshape(kv_heads * slots, -1, dim)
        prompt_scores = self._by_response(
            _attention_scores(self._by_group(query), views.prompt_keys, self._biases[0], scale)
        )
        scores = torch.cat(
            [prompt_scores, _attention_scores(query, views.response_keys, self._biases[1], scale)], dim=-1
        )
        prompt_weights, response_weights = scores.softmax(dim=-1).to(value.dtype).split(self._widths, dim=-1)
        attended = self._by_response(self._by_group(prompt_weights).bmm(views.prompt_values))
        attended.baddbmm_(response_weights, views.response_values)
        return attended.view(kv_heads, slots, -1).transpose(0, 1).reshape(slots, -1, dim)

    def _rebuild_views(self) -> None:
        """Rebuilds the views of the cache after its shapes or memory changed, and starts a new revision."""
        self.revision = object()
        self._biases = self.bias.flatten(0, 1)[:, None], self.response_bias[: self.window]
        self._widths = [self.bias.shape[2], self.window]
        self._has_gaps = len(self.grid_indices) < self.bias.shape[1] * self.group_size
        self.views = []
        for prompts, responses in zip(self.prompts, self.responses, strict=True):
            visible = responses[:, :, :, : self.window]
            (prompt_keys, prompt_values), (response_keys, response_values) = (
                prompts.flatten(1, 2),
                visible.flatten(1, 2),
            )
            self.views.append(
                LayerViews(visible.movedim(2, 0), prompt_keys.mT, prompt_values, response_keys.mT, response_values)
            )

    def _by_group(self, states: Tensor) -> Tensor:
        """Reshapes [kv heads x slots, h, x] to [kv heads x groups, group size x h, x], with zeros for dropped slots."""
        kv_heads, groups, _ = self.bias.shape
        width = states.shape[2]
        if self._has_gaps:
            grid = states.new_zeros(kv_heads, groups * self.group_size, *states.shape[1:])
            states = grid.index_copy_(1, self.grid_indices, states.unflatten(0, (kv_heads, -1)))
        return states.reshape(kv_heads * groups, -1, width)

    def _by_response(self, states: Tensor) -> Tensor:
        """Undoes `_by_group`."""
        kv_heads, groups, _ = self.bias.shape
        states = states.view(kv_heads * groups * self.group_size, -1, states.shape[2])
        if self._has_gaps:
            return states.unflatten(0, (kv_heads, -1)).index_select(1, self.grid_indices).flatten(0, 1)
        return states


def _attention_scores(query: Tensor, keys: Tensor, bias: Tensor, scale: float) -> Tensor:
    """Returns attention scores in fp32, as fused kernels keep them.

    Rounded to bf16, large scores would make the engine's log-probs differ from the trainer's.
    """
    if query.dtype == torch.float32:
        return torch.baddbmm(bias, query, keys, alpha=scale)
    return bias.add(bmm_fp32(query, keys), alpha=scale)


@dataclass(frozen=True)
class JoinedLayout:
    """An `AttentionLayout` for the tokens of several layouts, concatenated. `sizes` has each one's token count."""

    layouts: Sequence[AttentionLayout]
    sizes: list[int]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        parts = zip(self.layouts, query.split(self.sizes), key.split(self.sizes), value.split(self.sizes), strict=True)
        return torch.cat([layout.attend(layer, query, key, value, scale) for layout, query, key, value in parts])
