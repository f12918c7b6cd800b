"""What a gated delta net hands to the layout: everything that mixes one token with earlier ones."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class DeltaInputs:
    """One layer's inputs to the convolution and the gated delta rule, for all of its heads or for some."""

    mixed: Tensor  # [tokens, channels]: the queries, then the keys, then the values, before the convolution
    filters: Tensor  # [channels, kernel size]: the convolution's weights. The last is the present token's.
    log_decay: Tensor  # fp32 [tokens, value heads]
    beta: Tensor  # [tokens, value heads]: how strongly each token overwrites the state, from 0 to 1
    key_dim: int
    value_dim: int

    def by_head(self, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Splits [tokens, channels] into queries, keys and values, each [tokens, its heads, its dim]."""
        values = self.beta.shape[1] * self.value_dim
        keys = (mixed.shape[1] - values) // 2
        query, key, value = mixed.split([keys, keys, values], dim=1)
        return (
            query.unflatten(1, (-1, self.key_dim)),
            key.unflatten(1, (-1, self.key_dim)),
            value.unflatten(1, (-1, self.value_dim)),
        )


class Recurrence(Protocol):
    """Runs the convolution and the gated delta rule, and so decides which tokens continue from which."""

    def __call__(self, layer: int, inputs: DeltaInputs) -> Tensor:
        """Returns [tokens, value heads, value dim]."""


def unit_queries_and_keys(query: Tensor, key: Tensor, value_heads: int) -> tuple[Tensor, Tensor]:
    """Normalises and scales [..., key heads, dim], and repeats each head for its value heads. The result is fp32."""

    def unit(states: Tensor, length: float) -> Tensor:
        states = states.float()
        states = states * (length * torch.rsqrt(states.square().sum(-1, keepdim=True) + 1e-6))
        repeats = value_heads // states.shape[-2]
        return states if repeats == 1 else states.repeat_interleave(repeats, dim=-2)

    return unit(query, query.shape[-1] ** -0.5), unit(key, 1.0)
