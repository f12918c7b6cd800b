"""The native engine's attention layouts. A prompt's keys and values exist once, for all its responses."""

import math
from collections import defaultdict
from collections.abc import Sequence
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
    """A row of one new token per running response. Key heads come first, so that a group's queries are adjacent."""

    def __init__(self, cache: PromptCache, group_size: int) -> None:
        """Empties `cache`, so that the prompts are never held twice."""
        first = cache.layers[0]
        device, kv_heads = first[0].device, first[0].shape[2]
        lengths = torch.tensor([len(prompt) for prompt in first], device=device)
        self.group_size = group_size
        # Slot = group x group size + sample. Queries meet their prompt in this fixed grid.
        self.slots = torch.arange(len(first) * group_size, device=device)  # [running]
        padding = torch.arange(int(lengths.max()), device=device) >= lengths[:, None]
        self.bias = torch.where(padding, -math.inf, 0.0).repeat(kv_heads, 1, 1)  # [kv heads, groups, longest prompt]
        self.prompts: list[Tensor] = []  # Per layer: [2, kv heads, groups, longest prompt, dim]
        self.responses: list[Tensor] = []  # Per layer: [2, kv heads, running, room, dim]
        for layer in range(len(cache.layers)):
            prompts = pad_sequence(cache.layers.pop(layer), batch_first=True).permute(2, 3, 0, 1, 4).contiguous()
            self.prompts.append(prompts)
            self.responses.append(prompts.new_zeros(2, kv_heads, len(self.slots), 0, prompts.shape[4]))
        self.length = 0

    def advance(self) -> None:
        """Make room for the token that the next forward adds."""
        self.length += 1
        for layer, states in enumerate(self.responses):
            if states.shape[3] < self.length:
                self.responses[layer] = pad(states, (0, 0, 0, GROWTH))

    def keep(self, running: Tensor) -> None:
        """Drop the responses where `running` [running] is false, and the prompts that have none left."""
        kept = running.nonzero()[:, 0]
        slots = self.slots[kept]
        groups, renumbered = (slots // self.group_size).unique(return_inverse=True)
        self.slots = renumbered * self.group_size + slots % self.group_size
        for layer in range(len(self.prompts)):
            self.responses[layer] = self.responses[layer].index_select(2, kept)
            if len(groups) < self.bias.shape[1]:
                self.prompts[layer] = self.prompts[layer].index_select(2, groups)
        self.bias = self.bias.index_select(1, groups)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        running, kv_heads, dim = key.shape
        own = self.responses[layer].narrow(3, 0, self.length)
        own.select(3, -1).copy_(torch.stack([key, value]).transpose(1, 2))
        own_key, own_value = own.flatten(1, 2)
        prompt_key, prompt_value = self.prompts[layer].flatten(1, 2)

        # [kv heads x running, heads per kv head, dim]
        query = query.unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(0, 1).float() * scale
        # Fused kernels keep scores in fp32. Rounded to bf16, large ones would open a gap to the trainer.
        bias = self.bias.view(len(prompt_key), 1, -1)
        prompt_scores = self._by_response(torch.baddbmm(bias, self._by_group(query), prompt_key.float().mT))
        weights = torch.cat([prompt_scores, query.bmm(own_key.float().mT)], dim=-1).softmax(dim=-1).to(value.dtype)
        prompt_weights, own_weights = weights.split([bias.shape[2], self.length], dim=-1)
        attended = self._by_response(self._by_group(prompt_weights).bmm(prompt_value)).baddbmm(own_weights, own_value)
        return attended.view(kv_heads, running, -1, dim).transpose(0, 1).flatten(1, 2)

    def _by_group(self, states: Tensor) -> Tensor:
        """[kv heads x running, h, x] -> [kv heads x groups, group size x h, x], zero for finished responses."""
        kv_heads, groups, _ = self.bias.shape
        width = states.shape[2]
        if len(self.slots) < groups * self.group_size:
            grid = states.new_zeros(kv_heads, groups * self.group_size, *states.shape[1:])
            states = grid.index_copy_(1, self.slots, states.unflatten(0, (kv_heads, -1)))
        return states.reshape(kv_heads * groups, -1, width)

    def _by_response(self, states: Tensor) -> Tensor:
        """The inverse of `_by_group`."""
        kv_heads, groups, _ = self.bias.shape
        grid = states.view(kv_heads, groups * self.group_size, -1, states.shape[2])
        return (grid if grid.shape[1] == len(self.slots) else grid.index_select(1, self.slots)).flatten(0, 1)


@dataclass(frozen=True)
class JoinedLayout:
    """Rows of several layouts, end to end."""

    layouts: Sequence[AttentionLayout]
    sizes: list[int]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        parts = zip(self.layouts, query.split(self.sizes), key.split(self.sizes), value.split(self.sizes), strict=True)
        return torch.cat([layout.attend(layer, query, key, value, scale) for layout, query, key, value in parts])
