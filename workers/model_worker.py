"""What the actor, the reference and the critic all do: hand the driver's calls to a training backend."""

from collections.abc import Sequence
from pathlib import Path
from typing import Generic

from workers.batch import Objective, Output
from workers.models.routing import Routes
from workers.object_ref import ObjectRef
from workers.training.backend import RankUpdate, TrainingBackend
from workers.training.balance import MicroBatch


class ModelWorker(Generic[Output]):
    backend: TrainingBackend[Output]

    def infer(self, batches: ObjectRef[Sequence[MicroBatch]]) -> list[Output]:
        return self.backend.infer(batches.get())

    def infer_and_record_routes(self, batches: ObjectRef[Sequence[MicroBatch]]) -> tuple[list[Output], list[Routes]]:
        routes: list[Routes] = []
        return self.backend.infer(batches.get(), routes), routes

    def update(
        self, batches: ObjectRef[Sequence[MicroBatch]], objective: ObjectRef[Objective[Output]], lr: float
    ) -> RankUpdate[Output]:
        return self.backend.update(batches.get(), objective.get(), lr)

    def save(self, folder: Path, with_optimizer: bool) -> None:
        self.backend.save(folder, with_optimizer)

    def load(self, folder: Path) -> None:
        self.backend.load(folder)
