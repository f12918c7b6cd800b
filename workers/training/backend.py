"""What the roles ask of a training backend. All ranks of a pool make each call together."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol

from torch import Tensor

from workers.batch import Objective, Output
from workers.training.balance import MicroBatch


@dataclass(frozen=True)
class RankUpdate(Generic[Output]):
    outputs: list[Output]  # From before the step, as `score` gives them.
    shares: dict[str, float]  # Of the objective's metrics and of `loss`, summed over this rank's micro-batches.
    grad_norm: float  # Of the whole gradient, before clipping.
    applied: bool  # False if the loss or the gradient was not finite; then no weight or moment changed.


class TrainingBackend(Protocol[Output]):
    def score(self, batches: Sequence[MicroBatch]) -> list[Output]:
        """One output for each micro-batch that has responses; on the host and without gradient."""

    def update(self, batches: Sequence[MicroBatch], objective: Objective[Output], rate: float) -> RankUpdate[Output]:
        """One optimizer step on one mini-batch, even if it has no micro-batch."""

    def gather(self, names: Sequence[str]) -> dict[str, Tensor]:
        """These weights, whole, on the device and in the type that they compute in."""

    def save(self, folder: Path, with_optimizer: bool) -> None: ...

    def load(self, folder: Path) -> None:
        """What `save` wrote, under any layout."""
