"""Reduces per-token values to one number, in a way that does not depend on the split into micro-batches."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor

from trainer.algorithms.padding import Ragged


@dataclass(frozen=True)
class LossNormalizer:
    """The counts of a whole mini-batch, skipped groups included, by which each micro-batch's sums are divided."""

    responses: int
    tokens: int  # Counted before rejection sampling.
    accepted_tokens: int
    length_scale: float  # The constant divisor of `seq-mean-token-sum-norm`.

    @classmethod
    def count(cls, loss_masks: Ragged, accepted_masks: Ragged, length_scale: float) -> Self:
        tokens, accepted = (int(sum(map(np.count_nonzero, masks))) for masks in (loss_masks, accepted_masks))
        return cls(len(loss_masks), max(tokens, 1), max(accepted, 1), length_scale)

    def loss_term(self, losses: Tensor, mask: Tensor, mode: str) -> Tensor:
        """Returns a micro-batch's term of the loss under a `loss_agg_mode`. The inputs are [responses, tokens]."""
        sums = losses.where(mask, 0).sum(dim=1)
        if mode == "seq-mean-token-mean":
            return (sums / mask.sum(dim=1).clamp(min=1)).sum() / self.responses
        divisors = {
            "token-mean": self.tokens,
            "token-sum": 1,
            "seq-mean-token-sum": self.responses,
            "seq-mean-token-sum-norm": self.responses * self.length_scale,
        }
        return sums.sum() / divisors[mode]

    def mean_term(self, values: Tensor, mask: Tensor) -> Tensor:
        """Returns a micro-batch's term of a metric that is the mean over all accepted tokens."""
        return (values.detach() * mask).double().sum() / self.accepted_tokens
