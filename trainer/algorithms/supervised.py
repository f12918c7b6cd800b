"""The loss of supervised fine-tuning: the weighted negative log-likelihood of a row's own tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from trainer.algorithms.loss_aggregation import LossNormalizer
from trainer.algorithms.padding import Ragged, pad
from workers.batch import TokenLogProbs
from workers.upload import upload


@dataclass(frozen=True)
class SupervisedObjective:
    """The `Objective` of one batch of demonstrations."""

    weights: Ragged  # Each token's weight. It is 0 where the token has no loss.
    normalizer: LossNormalizer
    aggregation: str
    uses_dft: bool

    def select(self, responses: Sequence[int], /) -> Self:
        return replace(self, weights=[self.weights[index] for index in responses])

    def __call__(self, output: TokenLogProbs, /) -> tuple[Tensor, dict[str, Tensor]]:
        weights = upload(pad(self.weights), output.log_probs.device.type)  # [responses, longest]
        losses, mask = -weights * output.log_probs, weights > 0
        if self.uses_dft:
            losses = losses * output.log_probs.detach().exp()
        loss = self.normalizer.loss_term(losses, mask, self.aggregation)
        return loss, {"entropy": self.normalizer.mean_term(output.entropy, mask)}
