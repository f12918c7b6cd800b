"""What the roles ask of a training backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol

from workers.batch import Group, Objective, Output
from workers.training.micro_batches import MicroBatchLimit


@dataclass(frozen=True)
class PassResult(Generic[Output]):
    outputs: list[Output]  # One per micro-batch, in order; on the host and without gradient.
    tokens: int  # How many went through the decoder.


@dataclass(frozen=True)
class UpdateResult(PassResult[Output]):
    """Its outputs are those from before the step."""

    metrics: dict[str, float]  # The objective's, summed over micro-batches, with `loss` and the unclipped `grad_norm`.
    applied: bool  # False if the loss or the gradient was not finite; then no weight or moment changed.


class TrainingBackend(Protocol[Output]):
    def score(self, groups: Sequence[Group], limit: MicroBatchLimit) -> PassResult[Output]:
        """The model's output for every response."""

    def update(
        self, groups: Sequence[Group], limit: MicroBatchLimit, objective: Objective[Output], learning_rate: float
    ) -> UpdateResult[Output]:
        """One optimizer step on one mini-batch, even if `groups` is empty."""

    def save(self, folder: Path) -> None:
        """Write the weights as a Hugging Face checkpoint."""
