"""Sequence parallelism: each rank takes a stretch of a packed row, and in attention, some heads of all of it."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from workers.models.attention.packed import AttentionLayout
from workers.models.families import Family
from workers.models.packing import PackedBatch


class _AllToAll(torch.autograd.Function):
    """[ranks, ...]: slice i goes to rank i. It is its own inverse, and so its own gradient."""

    @staticmethod
    def forward(context: Any, sent: Tensor, ranks: dist.ProcessGroup) -> Tensor:
        context.ranks = ranks
        if ranks.size() == 1:
            return sent
        sent = sent.contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=ranks)
        return received

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, context.ranks), None


@dataclass(frozen=True)
class UlyssesLayout:
    whole: AttentionLayout
    tokens: int  # In the whole row, before it was padded to a multiple of the ranks.
    ranks: dist.ProcessGroup

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        size, own_tokens = self.ranks.size(), len(query)
        # Where the ranks do not divide the KV heads, each head is repeated until they do.
        repeats = size // math.gcd(size, key.shape[1])
        query, key, value = map(self._by_heads, (query, *(kv.repeat_interleave(repeats, dim=1) for kv in (key, value))))
        attended = self.whole.attend(layer, query, key, value, scale)  # [tokens, own heads, dim]
        padded = pad(attended, (0, 0, 0, 0, 0, size * own_tokens - self.tokens))
        return _AllToAll.apply(padded.unflatten(0, (size, -1)), self.ranks).transpose(0, 1).flatten(1, 2)

    def _by_heads(self, states: Tensor) -> Tensor:
        """[own tokens, heads, dim] -> [tokens, own heads, dim]."""
        sent = states.unflatten(1, (self.ranks.size(), -1)).transpose(0, 1)
        return _AllToAll.apply(sent, self.ranks).flatten(0, 1)[: self.tokens]


@dataclass(frozen=True)
class SequenceShard(PackedBatch):
    """Its labels and predictors are those of this rank's tokens; `in_response` is the whole row's."""

    is_own: Tensor  # [the whole row's response tokens] bool
    ranks: dist.ProcessGroup

    def by_response(self, per_label: Tensor) -> Tensor:
        """Whole responses on every rank. All compute the same loss, and each takes the gradient of its own tokens."""
        own = per_label.new_zeros(self.is_own.shape).masked_scatter(self.is_own, per_label)
        everyones = own.detach().clone()
        dist.all_reduce(everyones, group=self.ranks)
        return super().by_response(torch.where(self.is_own, own, everyones))


def local_shard(row: PackedBatch, ranks: dist.ProcessGroup, family: Family, multiple: int = 1) -> SequenceShard:
    """Of a length that `multiple` divides. Labels go with the token that predicts them, so none is shifted."""
    tokens = len(row.inputs.token_ids)
    length = math.ceil(tokens / ranks.size() / multiple) * multiple
    start, end = ranks.rank() * length, (ranks.rank() + 1) * length
    is_own = (start <= row.predictors) & (row.predictors < end)
    return SequenceShard(
        inputs=row.inputs.shard(start, length, family),
        layout=UlyssesLayout(row.layout, tokens, ranks),
        labels=row.labels[is_own],
        predictors=row.predictors[is_own] - start,
        in_response=row.in_response,
        is_own=is_own,
        ranks=ranks,
    )
