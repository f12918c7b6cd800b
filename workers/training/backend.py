"""The interface that the FSDP2 and Megatron backends implement, and the update logic that they share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

import numpy as np
import torch
from torch import Tensor, nn

from workers.batch import Output
from workers.device import Device
from workers.liveness import progress
from workers.models.families.base import Grid
from workers.models.routing import Routes
from workers.rank import RankContext
from workers.specs.model import ModelSpec
from workers.training.balance import MicroBatch
from workers.training.loss_scale import LossScale

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class RankUpdate:
    """What one rank reports about an optimizer step."""

    outputs: list[np.ndarray]  # The model's outputs before the step, in the form that `infer` returns.
    metrics: dict[str, float]  # The objective's metrics and `loss`, summed over this rank's micro-batches.
    grad_norm: float  # The norm of the whole gradient, before clipping.
    applied: bool  # False if the loss or the gradient was not finite; then no weight or moment changed.
    cache_misses: list[Grid]  # The images that a frozen vision tower had to compute, for the FLOP count.


class Outputs:
    """Keeps the outputs of a pass on the device, so that the host need not wait for any before the pass ends."""

    def __init__(self) -> None:
        self.padded: list[Tensor] = []  # Each is [the output's fields, responses, longest].
        self.lengths: list[list[int]] = []

    def add(self, batch: MicroBatch, output: Output) -> None:
        if batch.groups:
            self.padded.append(torch.stack([field.detach() for field in output]))
            self.lengths.append(batch.response_lengths)

    def download(self, device: Device) -> list[np.ndarray]:
        """Returns [the output's fields, the tokens of all responses] for each micro-batch that has responses."""
        return [
            np.concatenate([padded.numpy()[:, index, :length] for index, length in enumerate(lengths)], axis=1)
            for padded, lengths in zip(device.to_host(self.padded), self.lengths, strict=True)
        ]


class LossAccumulator:
    """Evaluates each micro-batch's objective, and collects the outputs and metrics without waiting for the device."""

    def __init__(self, scale: float) -> None:
        self.scale = scale
        self.outputs = Outputs()
        self.terms: list[tuple[str, Tensor]] = []  # Each micro-batch's term of each metric.

    def add(self, batch: MicroBatch, output: Output) -> Tensor:
        """Returns the micro-batch's scaled loss, to call `backward` on."""
        progress.tick()
        loss = output[0][:0].sum()  # A zero that depends on the model, so that a dummy batch runs backward too.
        if batch.groups:
            assert batch.objective
            term, metrics = batch.objective(output)
            loss = loss + term
            self.terms += [(name, value.detach()) for name, value in {**metrics, "loss": term}.items()]
            self.outputs.add(batch, output)
        return loss * self.scale

    def download_metrics(self, device: Device) -> dict[str, float]:
        """Returns each metric's sum over the micro-batches."""
        sums = {"loss": 0.0}
        for (name, _), term in zip(self.terms, device.to_host(term for _, term in self.terms), strict=True):
            sums[name] = sums.get(name, 0.0) + term.item()
        return sums


class TrainingBackend(ABC, Generic[Output]):
    """Holds one rank's shard of a model and of its optimizer. All ranks of a pool make each call together."""

    spec: ModelSpec
    rank: RankContext
    loss_scale: LossScale
    hf_model: nn.Module  # The Transformers model. Under LoRA, its layers have the adapters' scales.

    @abstractmethod
    def infer(self, batches: Sequence[MicroBatch], routes: list[Routes] | None = None) -> list[np.ndarray]:
        """Runs the model without gradient, and returns its outputs as `Outputs.download` does.

        If `routes` is given, the experts that this rank's tokens went to are appended to it, for every micro-batch.
        """

    def update(self, batches: Sequence[MicroBatch], lr: float) -> RankUpdate:
        """Takes one optimizer step on one mini-batch, even an empty one, unless the loss or gradient is not finite.

        After an overflow in fp16 it first tries again at a lower loss scale.
        """
        self.rank.features.missed.clear()
        while True:
            losses = LossAccumulator(self.loss_scale.value)
            grad_norm = self._backward(batches, losses)
            progress.tick()
            outputs, metrics = losses.outputs.download(self.spec.device), losses.download_metrics(self.spec.device)
            has_finite_loss = all(self.rank.all_gather(math.isfinite(metrics["loss"])))
            applied = has_finite_loss and math.isfinite(grad_norm)
            self._finish_update(lr if applied else None)
            self.spec.device.synchronize()  # Otherwise the next phase's timer would include this one's kernels.
            if applied:
                self.loss_scale.count_update()
            # After an overflow in fp16 the pass is repeated at a lower loss scale, so the update is not lost.
            if applied or not has_finite_loss or not self.loss_scale.lower():
                misses = self.rank.features.missed_grids(group for batch in batches for group in batch.groups)
                return RankUpdate(outputs, metrics, grad_norm, applied, misses)

    @abstractmethod
    def gather(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Returns the named weights unsharded, on the device and in the compute dtype."""

    @abstractmethod
    def move_towards(self, targets: dict[str, Tensor], share: float) -> None:
        """Moves the named weights of a frozen model by `share` of the way to these unsharded tensors."""

    @abstractmethod
    def save(self, folder: Path, with_optimizer: bool) -> dict[Path, str]:
        """Writes this rank's shards of the weights, and optionally of the optimizer's state.

        It returns the checksum of each file that this rank wrote.
        """

    @abstractmethod
    def load(self, folder: Path) -> None:
        """Loads what `save` wrote, under any parallel layout and by either backend."""

    @abstractmethod
    def release_device(self) -> None:
        """Offloads to the host what the config asks for, because another role is about to use the device."""

    @abstractmethod
    def _backward(self, batches: Sequence[MicroBatch], losses: LossAccumulator) -> float:
        """Accumulates, unscales and clips the gradient, and returns its norm before clipping."""

    @abstractmethod
    def _finish_update(self, lr: float | None) -> None:
        """Steps the optimizer, unless `lr` is None, and frees the gradient."""
