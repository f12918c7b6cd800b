"""The base class of the actor, reference and critic workers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Generic

import numpy as np

from workers.batch import Output
from workers.models.routing import Routes
from workers.object_ref import ObjectRef
from workers.training.backend import RankUpdate, TrainingBackend
from workers.training.balance import MicroBatch


class ModelWorker(Generic[Output]):
    """Fetches this rank's micro-batches, and passes the driver's calls on to a training backend."""

    backend: TrainingBackend[Output]

    def infer(self, batches: ObjectRef[Sequence[MicroBatch]]) -> list[np.ndarray]:
        """Runs a forward pass without gradient. See `TrainingBackend.infer` for the result."""
        return self.backend.infer(batches.get())

    def infer_and_record_routes(
        self, batches: ObjectRef[Sequence[MicroBatch]]
    ) -> tuple[list[np.ndarray], list[Routes]]:
        """Runs a forward pass, and also returns the experts that the routers chose in each micro-batch."""
        routes: list[Routes] = []
        return self.backend.infer(batches.get(), routes), routes

    def update(self, batches: ObjectRef[Sequence[MicroBatch]], lr: float) -> RankUpdate:
        """Takes one optimizer step on the micro-batches' objectives."""
        return self.backend.update(batches.get(), lr)

    def save(self, folder: Path, with_optimizer: bool) -> dict[Path, str]:
        return self.backend.save(folder, with_optimizer)

    def load(self, folder: Path) -> None:
        self.backend.load(folder)
