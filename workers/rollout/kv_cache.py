"""The native engine's attention layouts. A prompt's keys and values exist once, for all its responses."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from workers.models.attention import AttentionLayout

# Room for response tokens grows by this many, so that short answers do not pay for a long limit.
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


class DecodeLayout:
    """A row of one new token per running response."""

    def __init__(self, cache: PromptCache, group_size: int) -> None:
        """Empties `cache`, so that the prompts are never held twice."""
        first = cache.layers[0]
        device = first[0].device
        lengths = torch.tensor([len(prompt) for prompt in first], device=device)
        self.group_size = group_size
        # Slot = group x group size + sample. Queries meet their prompt in this fixed grid.
        self.slots = torch.arange(len(first) * group_size, device=device)  # [running]
        self.padding = torch.arange(int(lengths.max()), device=device) >= lengths[:, None]  # [groups, longest prompt]
        self.prompts: list[Tensor] = []  # Per layer: [2, groups, kv heads, longest prompt, dim]
        self.responses: list[Tensor] = []  # Per layer: [2, running, kv heads, room, dim]
        for layer in range(len(cache.layers)):
            prompts = pad_sequence(cache.layers.pop(layer), batch_first=True).permute(2, 0, 3, 1, 4).contiguous()
            self.prompts.append(prompts)
            self.responses.append(prompts.new_zeros(2, len(self.slots), prompts.shape[2], 0, prompts.shape[4]))
        self.length = 0

    def advance(self) -> None:
        """Make room for the token that the next forward adds."""
        self.length += 1
        for layer, states in enumerate(self.responses):
            if states.shape[3] < self.length:
                self.responses[layer] = pad(states, (0, 0, 0, GROWTH))

    def keep(self, running: Tensor) -> None:
        """Drop the responses where `running` [running] is false, and the prompts that have none left."""
        slots = self.slots[running]
        groups, renumbered = (slots // self.group_size).unique(return_inverse=True)
        self.slots = renumbered * self.group_size + slots % self.group_size
        for layer in range(len(self.prompts)):
            self.responses[layer] = self.responses[layer][:, running]
            if len(groups) < len(self.padding):
                self.prompts[layer] = self.prompts[layer][:, groups]
        self.padding = self.padding[groups]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self.responses[layer][0, :, :, self.length - 1] = key
        self.responses[layer][1, :, :, self.length - 1] = value
        own_key, own_value = self.responses[layer][:, :, :, : self.length]
        prompt_key, prompt_value = self.prompts[layer]

        # [running, kv heads, heads per kv head, dim]
        query = query.float().unflatten(1, (key.shape[1], -1)) * scale
        # Fused kernels keep scores in fp32. Rounded to bf16, large ones would open a gap to the trainer.
        prompt_scores, own_scores = self._by_group(query) @ prompt_key.float().mT, query @ own_key.float().mT
        prompt_scores.masked_fill_(self.padding[:, None, None], -math.inf)
        weights = torch.cat([self._by_response(prompt_scores), own_scores], dim=-1).softmax(dim=-1).to(value.dtype)
        prompt_weights, own_weights = weights.split([self.padding.shape[1], self.length], dim=-1)
        attended = self._by_response(self._by_group(prompt_weights) @ prompt_value) + own_weights @ own_value
        return attended.flatten(1, 2)

    def _by_group(self, states: Tensor) -> Tensor:
        """[running, kv heads, h, x] -> [groups, kv heads, group size x h, x], zero for finished responses."""
        slots = len(self.padding) * self.group_size
        if len(states) < slots:
            states = states.new_zeros(slots, *states.shape[1:]).index_copy_(0, self.slots, states)
        return states.unflatten(0, (-1, self.group_size)).transpose(1, 2).flatten(2, 3)

    def _by_response(self, states: Tensor) -> Tensor:
        """The inverse of `_by_group`."""
        states = states.unflatten(2, (self.group_size, -1)).transpose(1, 2).flatten(0, 1)
        return states if len(states) == len(self.slots) else states.index_select(0, self.slots)
