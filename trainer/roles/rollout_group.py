"""The driver's handle on the rollout engines."""

import math
from collections.abc import Sequence
from typing import Any

from trainer.data.rows import Row
from trainer.episodes.progress import GroupProgress
from trainer.roles.engine_setup import EngineSetup
from trainer.roles.environment_group import EnvironmentGroup
from trainer.roles.generation import Generation, OnGroup
from trainer.roles.replica_driver import Pacing
from trainer.roles.weight_sync import WeightSync
from workers.batch import Group, Prompt
from workers.cluster.group import WorkerGroup
from workers.rollout.engine import SamplingParams

# A replica holds this many times the responses that it can run, so that some are waiting when others end.
BACKLOG = 1.25


class RolloutWorkerGroup:
    """Generates responses on all replicas of the engine."""

    def __init__(
        self,
        workers: WorkerGroup[Any],
        setup: EngineSetup,
        sync_weights: WeightSync,
        is_deterministic: bool,
        environments: EnvironmentGroup | None = None,
    ) -> None:
        """With `is_deterministic`, each replica gets its share at once, so that its batches do not depend on timing."""
        self.workers = workers
        self.replica_size, self.max_running = setup.replica_size, setup.max_running
        self.sync_weights = sync_weights
        self.is_deterministic, self.environments = is_deterministic, environments

    def generate(self, prompts: list[Prompt], sampling: SamplingParams) -> list[Group]:
        """Generates `sampling.n` single replies to each prompt with the actor's current weights, and waits for them."""
        self.sync_weights()
        return self.submit(prompts, sampling).wait()

    def submit(
        self,
        prompts: list[Prompt],
        sampling: SamplingParams,
        on_group: OnGroup = lambda *_: None,
        rows: Sequence[Row] | None = None,
    ) -> Generation:
        """Starts new groups, as `start` does. Without their `rows`, the responses are single replies."""
        if rows is None:
            return self.start([GroupProgress(prompt, sampling) for prompt in prompts], on_group)
        return self.start([self.new_group(*pair, sampling) for pair in zip(rows, prompts, strict=True)], on_group)

    def new_group(self, row: Row, prompt: Prompt, sampling: SamplingParams) -> GroupProgress:
        environments = self.environments
        return environments.new_group(row, prompt, sampling) if environments else GroupProgress(prompt, sampling)

    def start(self, groups: list[GroupProgress], on_group: OnGroup, is_interruptible: bool = False) -> Generation:
        """Starts generating. Call `sync_weights` first, and wait for the result before any other call to the engine.

        A group stays on one replica, which then computes its prompt and its images once. Any thread may call
        `on_group`.
        """
        environments = self.environments if any(group.limits for group in groups) else None
        limit = BACKLOG * max([self.max_running, *(len(group.episodes) for group in groups[:1])])
        if self.is_deterministic or not (environments or len(self.workers.pool) > self.replica_size):
            limit = math.inf
        pacing = Pacing(limit, self.is_deterministic, is_interruptible)
        return Generation(self.workers, self.replica_size, groups, pacing, on_group, environments)
