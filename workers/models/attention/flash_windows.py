"""Sliding windows and two-way attention within an image, each as one call of variable-length flash attention.

The kernel aligns a sequence's last query with its last key, and counts a window back from there. So each sequence of
queries gets keys of its own, gathered from the packed sequence.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from workers.models.attention.packed import GroupLengths, tokens_up_to
from workers.models.attention.sequences import Sequences


@dataclass(frozen=True)
class GatheredCall:
    """A kernel call whose keys are gathered."""

    sequences: Sequences
    queries: Tensor  # [queries]: their indices in the packed sequence
    keys: Tensor  # [keys]: the same, with repeats
    window: int | None

    @classmethod
    def sliding(cls, groups: Sequence[GroupLengths], window: int) -> Self:
        """Returns the causal call for all tokens. A response's keys start with the last of its prompt's."""
        pairs, start = [], 0
        for prompt_length, lengths in groups:
            bounds = itertools.accumulate([prompt_length, *filter(None, lengths)], initial=start)
            prompt, *responses = (torch.arange(*span) for span in itertools.pairwise(bounds))
            pairs += [(prompt, prompt), *((own, torch.cat([prompt, own])) for own in responses)]
            start += prompt_length + sum(lengths)
        return cls.of(pairs, is_causal=True, window=window)

    @classmethod
    def of_images(cls, groups: Sequence[GroupLengths], images: Sequence[Sequence[range]], window: int | None) -> Self:
        """Returns the call for the image tokens, which see their sequence up to the end of their image."""
        pairs, start = [], 0
        for (prompt_length, lengths), spans in zip(groups, images, strict=True):
            for span in spans:
                keys = start + tokens_up_to((prompt_length, lengths), span)
                pairs.append((keys[-len(span) :], keys))
            start += prompt_length + sum(lengths)
        return cls.of(pairs, is_causal=False, window=window)

    @classmethod
    def of(cls, pairs: list[tuple[Tensor, Tensor]], is_causal: bool, window: int | None) -> Self:
        """Takes each sequence's queries and keys. Keys that lie before every query's window are not gathered."""
        queries = [own for own, _ in pairs]
        keys = [seen[-(len(own) + window - 1) :] if window else seen for own, seen in pairs]
        sequences = Sequences.of(list(map(len, queries)), list(map(len, keys)), is_causal)
        return cls(sequences, torch.cat(queries), torch.cat(keys), window)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Takes the whole packed sequence, [tokens, heads, dim], and returns [queries, heads, dim]."""
        inputs = query.index_select(0, self.queries), key.index_select(0, self.keys), value.index_select(0, self.keys)
        reach = self.window and self.window - 1
        kernel = torch.ops.aten._flash_attention_forward
        return kernel(*inputs, *self.sequences.arguments, False, scale=scale, window_size_left=reach)[0]
