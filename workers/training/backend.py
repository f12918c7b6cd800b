"""What the roles ask of a training backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from workers.batch import Group, Objective, TokenScores
from workers.training.micro_batches import MicroBatchLimit


@dataclass(frozen=True)
class PassResult:
    scores: list[TokenScores]  # One per micro-batch, in order; on the host and without gradient.
    metrics: dict[str, float]  # The objective's, summed over micro-batches.
    tokens: int  # How many went through the decoder.


class TrainingBackend(Protocol):
    def run_pass(self, groups: Sequence[Group], limit: MicroBatchLimit, objective: Objective | None) -> PassResult:
        """Score every response. With an objective, also add its gradient to the weights'."""

    def apply_gradients(self, learning_rate: float) -> float:
        """Clip, step and clear. Returns the norm before clipping; if that is not finite, no weight changes."""

    def save(self, folder: Path) -> None:
        """Write the weights as a Hugging Face checkpoint."""
