"""The driver's handle on the rollout engines."""

import functools
import itertools
from dataclasses import replace
from typing import Any

from trainer.roles.weight_sync import WeightSync
from workers.batch import Group, Prompt
from workers.buckets import even_slices
from workers.cluster.group import Pending, WorkerGroup
from workers.rollout.engine import Engine, SamplingParams


class RolloutWorkerGroup:
    """Generates responses on all replicas of the engine."""

    def __init__(self, workers: WorkerGroup[Any], replica_size: int, sync_weights: WeightSync) -> None:
        self.workers = workers
        self.replica_size = replica_size
        self.sync_weights = sync_weights

    def generate(self, prompts: list[Prompt], sampling: SamplingParams) -> list[Group]:
        """Generates `sampling.n` responses to each prompt with the actor's current weights, and waits for them."""
        self.sync_weights()
        return self.submit(prompts, sampling)()

    def submit(self, prompts: list[Prompt], sampling: SamplingParams) -> Pending[list[Group]]:
        """Starts generating. Call `sync_weights` first, and await the result before any other call to this pool.

        A group stays on one replica, which then computes its prompt and its images once.
        """
        prompts = [replace(prompt, experts=None) for prompt in prompts]
        replicas = even_slices(len(prompts), len(self.workers.pool) // self.replica_size)
        by_rank = [prompts[replica] for replica in replicas for _ in range(self.replica_size)]
        outputs = self.workers.each(Engine.generate, by_rank, sampling)

        @functools.cache
        def groups() -> list[Group]:
            return [
                Group(replace(prompt, experts=output.prompt_experts), output.responses)
                for prompt, output in zip(prompts, itertools.chain(*outputs()), strict=True)
            ]

        return groups
