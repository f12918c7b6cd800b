"""From per-token values to one number, by the whole mini-batch's totals, so that micro-batches' shares add up."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Totals:
    """Of one mini-batch, skipped groups included. Tensors below are [some of its responses, tokens]."""

    responses: int
    tokens: int  # Before rejection.
    kept_tokens: int
    length_scale: float

    @classmethod
    def of(cls, mask: Tensor, kept: Tensor, length_scale: float) -> "Totals":
        return cls(len(mask), max(int(mask.sum()), 1), max(int(kept.sum()), 1), length_scale)

    def loss_share(self, per_token: Tensor, mask: Tensor, mode: str) -> Tensor:
        sums = per_token.where(mask, 0).sum(dim=1)
        if mode == "seq-mean-token-mean":
            return (sums / mask.sum(dim=1).clamp(min=1)).sum() / self.responses
        divisors = {
            "token-mean": self.tokens,
            "token-sum": 1,
            "seq-mean-token-sum": self.responses,
            "seq-mean-token-sum-norm": self.responses * self.length_scale,
        }
        return sums.sum() / divisors[mode]

    def mean_share(self, per_token: Tensor, mask: Tensor) -> Tensor:
        """For metrics: a plain mean over the tokens that were kept."""
        return (per_token.detach() * mask).double().sum() / self.kept_tokens
