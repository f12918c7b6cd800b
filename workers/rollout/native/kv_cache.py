"""The native engine's attention layouts. A prompt's keys and values exist once, for all its responses."""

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
    """Collects the prompts' keys and values as they are prefilled, a packed row at a time."""

    def __init__(self) -> None:
        self.layers: dict[int, list[Tensor]] = defaultdict(list)  # Per prompt: [tokens, 2, kv heads, dim]


@dataclass(frozen=True)
class PrefillLayout:
    packed: AttentionLayout
    lengths: list[int]  # Of the row's prompts.
    cache: PromptCache

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self.cache.layers[layer] += torch.stack([key, value], dim=1).split(self.lengths)
        return self.packed.attend(layer, query, key, value, scale)


class Held(NamedTuple):
    """Views of one layer's cache, as attention reads them."""

    states: Tensor  # [rows, 2, kv heads, room, dim]: the responses' keys and values
    prompt_keys: Tensor  # [kv heads x groups, dim, longest prompt]
    prompt_values: Tensor  # [kv heads x groups, longest prompt, dim]
    own_keys: Tensor  # [kv heads x rows, dim, room]
    own_values: Tensor  # [kv heads x rows, room, dim]


class DecodeLayout:
    """A row of one new token per response. Key heads come first, so that a group's queries are adjacent.

    Until `revision` changes, `attend` runs the same kernels on the same memory, so a recording of it can be replayed.
    """

    def __init__(self, cache: PromptCache, group_size: int, max_tokens: int) -> None:
        """Empties `cache`, so that the prompts are never held twice."""
        first = cache.layers[0]
        device, kv_heads = first[0].device, first[0].shape[2]
        lengths = torch.tensor([len(prompt) for prompt in first], device=device)
        self.group_size = group_size
        # Slot = group x group size + sample. Queries meet their prompt in this fixed grid.
        self.slots = torch.arange(len(first) * group_size, device=device)  # [rows]
        padding = torch.arange(int(lengths.max()), device=device) >= lengths[:, None]
        self.bias = torch.where(padding, -math.inf, 0.0).repeat(kv_heads, 1, 1)  # [kv heads, groups, longest prompt]
        self.own_bias = torch.full((max_tokens,), -math.inf, device=device)  # Hides the places not yet written.
        self.place = torch.full((1,), -1, device=device)  # Where the next forward writes.
        self.prompts: list[Tensor] = []  # Per layer: [2, kv heads, groups, longest prompt, dim]
        self.responses: list[Tensor] = []  # Per layer: [2, kv heads, rows, max tokens, dim]
        for layer in range(len(cache.layers)):
            prompts = pad_sequence(cache.layers.pop(layer), batch_first=True).permute(2, 3, 0, 1, 4).contiguous()
            self.prompts.append(prompts)
            self.responses.append(prompts.new_empty(2, kv_heads, len(self.slots), max_tokens, prompts.shape[4]))
        self.length = self.room = 0
        self._revise()

    @property
    def tokens(self) -> int:
        """That it has memory for."""
        return self.bias.shape[1:].numel() + len(self.slots) * len(self.own_bias)

    def advance(self) -> None:
        """Before each forward."""
        self.own_bias[self.length].zero_()
        self.place += 1
        self.length += 1
        if self.length > self.room:
            for states in self.responses:
                states[:, :, :, self.room : self.room + GROWTH].zero_()  # A hidden NaN would still spread.
            self.room = min(self.room + GROWTH, len(self.own_bias))
            self._revise()

    def keep(self, running: Tensor) -> None:
        """Drop the rows where `running` [rows] is false, and the prompts that have none left."""
        kept = running.nonzero()[:, 0]
        slots = self.slots[kept]
        groups, renumbered = (slots // self.group_size).unique(return_inverse=True)
        self.slots = renumbered * self.group_size + slots % self.group_size
        self.held: list[Held] = []  # Or the views would keep every layer's old memory.
        for layer, states in enumerate(self.responses):
            self.responses[layer] = states.new_empty(*states.shape[:2], len(kept), *states.shape[3:])
            self.responses[layer][:, :, :, : self.room] = states[:, :, :, : self.room].index_select(2, kept)
            if len(groups) < self.bias.shape[1]:
                self.prompts[layer] = self.prompts[layer].index_select(2, groups)
        self.bias = self.bias.index_select(1, groups)
        self._revise()

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        held, (rows, kv_heads, dim) = self.held[layer], key.shape
        held.states.index_copy_(3, self.place, torch.stack([key, value], dim=1).unsqueeze(3))
        # [kv heads x rows, heads per kv head, dim]
        query = query.view(rows, kv_heads, -1, dim).transpose(0, 1).reshape(kv_heads * rows, -1, dim)
        prompt_scores = self._by_response(_scores(self._by_group(query), held.prompt_keys, self._biases[0], scale))
        scores = torch.cat([prompt_scores, _scores(query, held.own_keys, self._biases[1], scale)], dim=-1)
        prompt_weights, own_weights = scores.softmax(dim=-1).to(value.dtype).split(self._widths, dim=-1)
        attended = self._by_response(self._by_group(prompt_weights).bmm(held.prompt_values))
        attended.baddbmm_(own_weights, held.own_values)
        return attended.view(kv_heads, rows, -1).transpose(0, 1).reshape(rows, -1, dim)

    def _revise(self) -> None:
        self.revision = object()
        self._biases = self.bias.flatten(0, 1)[:, None], self.own_bias[: self.room]
        self._widths = [self.bias.shape[2], self.room]
        self._has_gaps = len(self.slots) < self.bias.shape[1] * self.group_size
        self.held = []
        for prompts, responses in zip(self.prompts, self.responses, strict=True):
            own = responses[:, :, :, : self.room]
            (prompt_keys, prompt_values), (own_keys, own_values) = prompts.flatten(1, 2), own.flatten(1, 2)
            self.held.append(Held(own.movedim(2, 0), prompt_keys.mT, prompt_values, own_keys.mT, own_values))

    def _by_group(self, states: Tensor) -> Tensor:
        """[kv heads x rows, h, x] -> [kv heads x groups, group size x h, x], zero for responses that have left."""
        kv_heads, groups, _ = self.bias.shape
        width = states.shape[2]
        if self._has_gaps:
            grid = states.new_zeros(kv_heads, groups * self.group_size, *states.shape[1:])
            states = grid.index_copy_(1, self.slots, states.unflatten(0, (kv_heads, -1)))
        return states.reshape(kv_heads * groups, -1, width)

    def _by_response(self, states: Tensor) -> Tensor:
        """The inverse of `_by_group`."""
        kv_heads, groups, _ = self.bias.shape
        states = states.view(kv_heads * groups * self.group_size, -1, states.shape[2])
        if self._has_gaps:
            return states.unflatten(0, (kv_heads, -1)).index_select(1, self.slots).flatten(0, 1)
        return states


def _scores(query: Tensor, keys: Tensor, bias: Tensor, scale: float) -> Tensor:
    """In fp32, as fused kernels keep them. Rounded to bf16, large ones would open a gap to the trainer."""
    if query.dtype == torch.float32:
        return torch.baddbmm(bias, query, keys, alpha=scale)
    return bias.add(bmm_fp32(query, keys), alpha=scale)


@dataclass(frozen=True)
class JoinedLayout:
    """Rows of several layouts, end to end."""

    layouts: Sequence[AttentionLayout]
    sizes: list[int]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        parts = zip(self.layouts, query.split(self.sizes), key.split(self.sizes), value.split(self.sizes), strict=True)
        return torch.cat([layout.attend(layer, query, key, value, scale) for layout, query, key, value in parts])
