"""The worker groups of a job that only generates."""

from typing import Any

from trainer.job import Job
from trainer.roles.worker_groups import Roles
from workers.cluster.group import WorkerLauncher
from workers.specs.model import ModelSpec
from workers.weight_source import SavedActor, WeightSource


class GenerationRoles(Roles):
    """Has a `WeightSource` in the actor's place, and starts the engine and the rewards only if they are needed."""

    def __init__(self, job: Job, executor: WorkerLauncher, saved: SavedActor | None) -> None:
        unneeded = ["rollout"] * bool(job.config.generate.responses_key) + ["reward"] * (not job.rewards)
        super().__init__(job, executor, without=unneeded)
        self.saved = saved

    def _actor_worker(self, spec: ModelSpec, merged_scales: dict[str, float]) -> tuple[Any, ...]:
        return WeightSource, spec, merged_scales, self.saved
