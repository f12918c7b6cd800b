"""Ulysses sequence parallelism: each rank has a shard of the tokens, and within attention some heads of all tokens."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from workers.models.attention.packed import LayoutWrapper
from workers.models.delta_net.inputs import DeltaInputs, Recurrence
from workers.models.families import Family
from workers.models.packing import PackedBatch


class _AllToAll(torch.autograd.Function):
    """Sends slice i of a tensor [ranks, ...] to rank i. The exchange is its own inverse, and so its own gradient."""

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
class UlyssesLayout(LayoutWrapper):
    """An `AttentionLayout` that exchanges tokens for heads, applies the whole sequence's layout, and exchanges back."""

    tokens: int  # The whole sequence's length, before it was padded to a multiple of the ranks.
    local_tokens: int
    ranks: dist.ProcessGroup

    @property
    def recurrence(self) -> Recurrence | None:
        return self.inner.recurrence and self._recur

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        query, key, value = map(self._split_by_heads, (query, self._divisible(key), self._divisible(value)))
        return self._split_by_tokens(self.inner.attend(layer, query, key, value, scale))

    def _recur(self, layer: int, inputs: DeltaInputs) -> Tensor:
        """Runs a gated delta net on this rank's heads of all tokens, and its convolution on those heads' channels."""
        assert self.inner.recurrence is not None

        def by_rank(mixed: Tensor) -> Tensor:
            """Rearranges [rows, channels] into [rows, ranks, a rank's channels]."""
            parts = (self._divisible(own).reshape(len(mixed), self.ranks.size(), -1) for own in inputs.by_head(mixed))
            return torch.cat(list(parts), dim=2)

        gates = self._split_by_heads(torch.stack([inputs.log_decay, inputs.beta.float()], dim=2))
        local = replace(
            inputs,
            mixed=self._split_by_heads(by_rank(inputs.mixed))[:, 0],
            filters=by_rank(inputs.filters.T)[:, self.ranks.rank()].T,
            log_decay=gates[:, :, 0],
            beta=gates[:, :, 1].to(inputs.beta.dtype),
        )
        return self._split_by_tokens(self.inner.recurrence(layer, local))

    def _divisible(self, states: Tensor) -> Tensor:
        """Repeats each head of [tokens, heads, dim] until the ranks divide the heads."""
        repeats = self.ranks.size() // math.gcd(self.ranks.size(), states.shape[1])
        return states if repeats == 1 else states.repeat_interleave(repeats, dim=1)

    def _split_by_tokens(self, states: Tensor) -> Tensor:
        """Exchanges [tokens, local heads, dim] for [local tokens, heads, dim]."""
        padded = pad(states, (0, 0, 0, 0, 0, self.ranks.size() * self.local_tokens - self.tokens))
        return _AllToAll.apply(padded.unflatten(0, (self.ranks.size(), -1)), self.ranks).transpose(0, 1).flatten(1, 2)

    def _split_by_heads(self, states: Tensor) -> Tensor:
        """Exchanges [local tokens, heads, dim] for [tokens, local heads, dim]."""
        sent = states.unflatten(1, (self.ranks.size(), -1)).transpose(0, 1)
        return _AllToAll.apply(sent, self.ranks).flatten(0, 1)[: self.tokens]


@dataclass(frozen=True)
class SequenceShard(PackedBatch):
    """One rank's shard of a packed batch.

    `labels`, `predictors` and `padded_indices` cover this rank's tokens only. `padded_shape` is the whole batch's.
    """

    ranks: dist.ProcessGroup

    def by_response(self, per_label: Tensor) -> Tensor:
        """Returns whole responses on every rank, [responses, longest].

        All ranks then compute the same loss, and each backpropagates through its own tokens only.
        """
        summed = super().by_response(per_label.detach())
        dist.all_reduce(summed, group=self.ranks)
        return summed.index_put(tuple(self.padded_indices), per_label)


def local_shard(packed: PackedBatch, ranks: dist.ProcessGroup, family: Family, multiple: int = 1) -> SequenceShard:
    """Returns this rank's shard of a packed batch on the host, padded to a length that `multiple` divides.

    A label goes to the rank of the token that predicts it, so no label has to be shifted across ranks.
    """
    tokens = len(packed.inputs.token_ids)
    length = math.ceil(tokens / ranks.size() / multiple) * multiple
    start, end = ranks.rank() * length, (ranks.rank() + 1) * length
    is_local = (start <= packed.predictors) & (packed.predictors < end)
    return SequenceShard(
        inputs=packed.inputs.shard(start, length, family),
        layout=UlyssesLayout(packed.layout, tokens, length, ranks),
        labels=packed.labels[is_local],
        predictors=packed.predictors[is_local] - start,
        padded_shape=packed.padded_shape,
        padded_indices=packed.padded_indices[:, is_local],
        ranks=ranks,
    )
