"""What the roles ask of a training backend. All ranks of a pool make each call together."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

from torch import Tensor

from workers.batch import Objective, Output
from workers.liveness import progress
from workers.models.families.base import Grid
from workers.models.routing import Routes
from workers.rank import RankContext
from workers.specs.model import ModelSpec
from workers.training.balance import MicroBatch
from workers.training.loss_scale import LossScale

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class RankUpdate(Generic[Output]):
    outputs: list[Output]  # From before the step, as `score` gives them.
    shares: dict[str, float]  # Of the objective's metrics and of `loss`, summed over this rank's micro-batches.
    grad_norm: float  # Of the whole gradient, before clipping.
    applied: bool  # False if the loss or the gradient was not finite; then no weight or moment changed.
    cache_misses: list[Grid]  # Of the images that a frozen tower computed, for want of cached features.


class Losses(Generic[Output]):
    """Applies the objective to one micro-batch after another, and keeps what the driver wants of them."""

    def __init__(self, objective: Objective[Output], scale: float) -> None:
        self.objective: Objective[Output] = objective
        self.scale = scale
        self.outputs: list[Output] = []
        self.shares = {"loss": 0.0}

    def add(self, batch: MicroBatch, output: Output) -> Tensor:
        """What to go backward from."""
        progress.tick()
        loss = output[0][:0].sum()  # A zero that depends on the model: every rank goes back through it.
        if batch.groups:
            own_loss, shares = self.objective(batch.responses, output)
            loss = loss + own_loss
            for name, share in {**shares, "loss": own_loss}.items():
                self.shares[name] = self.shares.get(name, 0.0) + share.item()
            self.outputs.append(on_host(output))
        return loss * self.scale


class TrainingBackend(ABC, Generic[Output]):
    spec: ModelSpec
    rank: RankContext
    loss_scale: LossScale

    @abstractmethod
    def infer(self, batches: Sequence[MicroBatch], routes: list[Routes] | None = None) -> list[Output]:
        """One output for each micro-batch that has responses; on the host and without gradient.

        To `routes` it adds, for every micro-batch, the experts that this rank's tokens went to.
        """

    def update(self, batches: Sequence[MicroBatch], objective: Objective[Output], lr: float) -> RankUpdate[Output]:
        """One optimizer step on one mini-batch, even if it has no micro-batch."""
        self.rank.features.missed.clear()
        while True:
            losses = Losses(objective, self.loss_scale.value)
            grad_norm = self._backward(batches, losses)
            progress.tick()
            has_finite_loss = all(self.rank.exchange(math.isfinite(losses.shares["loss"])))
            applied = has_finite_loss and math.isfinite(grad_norm)
            self._finish_update(lr if applied else None)
            self.spec.device.synchronize()  # Or the next phase would be charged with this one's time.
            if applied:
                self.loss_scale.count_update()
            # An overflow in fp16 costs a second pass, not the update.
            if applied or not has_finite_loss or not self.loss_scale.lower():
                cache_misses = self.rank.features.missed_grids(group for batch in batches for group in batch.groups)
                return RankUpdate(losses.outputs, losses.shares, grad_norm, applied, cache_misses)

    @abstractmethod
    def gather(self, names: Sequence[str]) -> dict[str, Tensor]:
        """These weights, whole, on the device and in the type that they compute in."""

    @abstractmethod
    def save(self, folder: Path, with_optimizer: bool) -> None: ...

    @abstractmethod
    def load(self, folder: Path) -> None:
        """What `save` wrote, under any layout and either backend."""

    @abstractmethod
    def _backward(self, batches: Sequence[MicroBatch], losses: Losses[Output]) -> float:
        """Leaves the whole gradient, clipped and without the loss scale. Returns its norm before clipping."""

    @abstractmethod
    def _finish_update(self, lr: float | None) -> None:
        """Steps, if there is a rate, and drops the gradient."""


def on_host(output: Output) -> Output:
    return type(output)(*(tensor.detach().cpu() for tensor in output))
