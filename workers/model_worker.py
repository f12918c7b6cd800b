"""What the actor, the reference and the critic all do: hand the driver's calls to a training backend."""

from collections.abc import Sequence
from pathlib import Path
from typing import Generic

from workers.batch import Objective, Output
from workers.cluster.shared import Shared
from workers.models.routing import Routes
from workers.training.backend import RankUpdate, TrainingBackend
from workers.training.balance import MicroBatch


class ModelWorker(Generic[Output]):
    backend: TrainingBackend[Output]

    def score(self, batches: Shared[Sequence[MicroBatch]]) -> list[Output]:
        return self.backend.score(batches.get())

    def score_and_route(self, batches: Shared[Sequence[MicroBatch]]) -> tuple[list[Output], list[Routes]]:
        routes: list[Routes] = []
        return self.backend.score(batches.get(), routes), routes

    def update(
        self, batches: Shared[Sequence[MicroBatch]], objective: Shared[Objective[Output]], rate: float
    ) -> RankUpdate[Output]:
        return self.backend.update(batches.get(), objective.get(), rate)

    def save(self, folder: Path, with_optimizer: bool) -> None:
        self.backend.save(folder, with_optimizer)

    def load(self, folder: Path) -> None:
        self.backend.load(folder)
