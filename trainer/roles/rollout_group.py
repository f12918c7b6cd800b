"""The driver's handle on the rollout engines."""

import math
from typing import Any

from trainer.roles.engine_setup import EngineSetup
from trainer.roles.generation import Generation, OnGroup
from trainer.roles.weight_sync import WeightSync
from workers.batch import Group, Prompt
from workers.cluster.group import WorkerGroup
from workers.rollout.engine import SamplingParams

# A replica holds this many times the responses that it can run, so that some are waiting when others end.
BACKLOG = 1.25


class RolloutWorkerGroup:
    """Generates responses on all replicas of the engine."""

    def __init__(
        self, workers: WorkerGroup[Any], setup: EngineSetup, sync_weights: WeightSync, is_deterministic: bool
    ) -> None:
        """With `is_deterministic`, each replica gets its share at once, so that its batches do not depend on timing."""
        self.workers = workers
        self.replica_size, self.max_running = setup.replica_size, setup.max_running
        self.sync_weights = sync_weights
        self.is_balanced = len(workers.pool) > setup.replica_size and not is_deterministic

    def generate(self, prompts: list[Prompt], sampling: SamplingParams) -> list[Group]:
        """Generates `sampling.n` responses to each prompt with the actor's current weights, and waits for them."""
        self.sync_weights()
        return self.submit(prompts, sampling).wait()

    def submit(
        self, prompts: list[Prompt], sampling: SamplingParams, on_group: OnGroup = lambda *_: None
    ) -> Generation:
        """Starts generating. Call `sync_weights` first, and wait for the result before any other call to this pool.

        A group stays on one replica, which then computes its prompt and its images once. Any thread may call
        `on_group`.
        """
        limit = BACKLOG * max(self.max_running, sampling.n) if self.is_balanced else math.inf
        return Generation(self.workers, self.replica_size, prompts, sampling, limit, on_group)
