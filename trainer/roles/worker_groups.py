"""Starts the worker groups of a job, and gives the loop one plain call for each thing they do."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from conf.errors import ConfigError
from trainer.data.rows import Row
from trainer.experience import Rollout
from trainer.job import Job
from trainer.layout.placement import pool_shapes
from trainer.layout.specs import micro_batch_limits, model_specs
from trainer.rewards.aggregate import RewardAggregator, run_settings
from trainer.rewards.requests import requests_for
from trainer.roles.engine_setup import engine_setup
from trainer.roles.model_group import ModelWorkerGroup
from trainer.roles.weight_sync import WeightSync, init_weight_update_group
from workers.actor import ActorWorker
from workers.batch import Group, Prompt, TokenLogProbs, TokenValues
from workers.buckets import even_slices
from workers.cluster.group import Launcher, Pending, Pool, WorkerGroup
from workers.cluster.worker_process import WorkerInfo
from workers.critic import CriticWorker
from workers.rank import ROLE, RankContext
from workers.ref import LoraRefWorker, RefWorker
from workers.reward.worker import RewardWorker
from workers.rollout.engine import Engine, SamplingParams


class Roles:
    def __init__(self, job: Job, executor: Launcher) -> None:
        """Reserves the devices and joins the ranks. No model exists before `start`."""
        self.job = job
        self.encoder = job.encoder
        self.executor = executor
        self.specs = model_specs(job.config)
        reward = job.config.reward
        self.tally = RewardAggregator(job.rewards, reward.fallback_score)
        # Megatron overlaps communication with computing only if kernels start in order.
        variables = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if any(own.megatron for own in self.specs.values()) else {}
        self.pools = executor.model_pools(job.config.trainer.device, pool_shapes(job.config), variables)
        facts = run_settings(job.config, job.total_steps, job.columns)
        scorers = executor.reward_pool(reward.num_workers, reward.num_gpus, reward.shares_devices)
        self.reward = WorkerGroup("reward", scorers, RewardWorker, reward, facts)
        actor = self.specs["actor"]
        self.ranks = {
            role: WorkerGroup(ROLE, pool, RankContext, len(pool), actor.device, actor.config.feature_cache_gb)
            for role, pool in self.pools.items()
        }
        for ranks in self.ranks.values():
            ranks.wait_until_started()
            if len(ranks.pool) > 1:
                point = ranks.broadcast(RankContext.open_store, ranks.broadcast(RankContext.address))[0]
                ranks.broadcast(RankContext.join, point)
        if "rollout" in self.ranks:
            init_weight_update_group(self.ranks["actor"], self.ranks["rollout"])

    def start(self, on_start: Callable[[list[WorkerInfo]], None]) -> None:
        config, roles, specs = self.job.config, self.job.config.actor_rollout_ref, self.specs
        temperature, limits = roles.rollout.temperature, micro_batch_limits(config)

        def launch(role: str, factory: Callable[..., Any], *arguments: Any) -> WorkerGroup[Any]:
            workers = WorkerGroup(role, self._pool(role), factory, *arguments)
            on_start(workers.wait_until_started())
            return workers

        if config.reward.shares_devices:  # Or the engine would take the memory that they load for its own.
            self.reward.wait_until_started()
        # The engine comes first: it sizes its cache by the memory that it finds free.
        plan = engine_setup(
            self.job, min(self.ranks.get("rollout", self.ranks["actor"]).broadcast(RankContext.device_bytes))
        )
        self.rollout = launch("rollout", plan.worker, specs["actor"], *plan.arguments)
        self.replica_size = plan.replica_size
        actors = launch("actor", ActorWorker, specs["actor"], roles.actor.optim, temperature, plan.merged_scales)
        self.actor: ModelWorkerGroup[TokenLogProbs] = ModelWorkerGroup(
            actors, specs["actor"], self.executor, limits["old"], limits["actor"], replays=True
        )
        self.sync_weights = WeightSync(plan, self.actor, self.rollout)
        if config.needs_reference:
            if config.reference_is_actor:
                workers = launch("ref", LoraRefWorker)
            else:
                workers = launch("ref", RefWorker, specs["ref"], temperature)
            limit = limits["ref"]
            self.ref: ModelWorkerGroup[TokenLogProbs] = ModelWorkerGroup(
                workers, specs["ref"], self.executor, limit, limit
            )
        if config.needs_critic:
            critic = config.critic
            workers = launch("critic", CriticWorker, specs["critic"], critic.optim)
            limit = limits["critic"]
            self.critic: ModelWorkerGroup[TokenValues] = ModelWorkerGroup(
                workers, specs["critic"], self.executor, limit, limit
            )
        on_start(self.reward.wait_until_started())

    @property
    def trained(self) -> dict[str, ModelWorkerGroup[Any]]:
        return {role: getattr(self, role) for role in self.job.models}

    def enter_step(self, step: int) -> None:
        for ranks in self.ranks.values():
            ranks.broadcast(RankContext.enter_step, step)

    @contextlib.contextmanager
    def tracing(self, folder: Path) -> Iterator[None]:
        """Each rank of each pool writes a trace of what it did meanwhile."""
        for ranks in self.ranks.values():
            ranks.broadcast(RankContext.start_trace)
        yield
        for pool, ranks in self.ranks.items():
            ranks.broadcast(RankContext.finish_trace, folder, pool)

    def generate(self, prompts: list[Prompt], sampling: SamplingParams) -> list[Group]:
        return self.start_generating(prompts, sampling)()

    def start_generating(self, prompts: list[Prompt], sampling: SamplingParams) -> Pending[list[Group]]:
        """With the actor's present weights. The engine's pool takes no other call until this one is awaited.

        A group stays on one replica, which then computes its prompt and its images once.
        """
        prompts = [replace(prompt, experts=None) for prompt in prompts]
        self.sync_weights()
        shares = even_slices(len(prompts), len(self.rollout.pool) // self.replica_size)
        by_rank = [prompts[share] for share in shares for _ in range(self.replica_size)]
        answers = self.rollout.each(Engine.generate, by_rank, sampling)
        return lambda: [
            Group(replace(prompt, experts=answer.prompt_experts), answer.responses)
            for prompt, answer in zip(prompts, itertools.chain(*answers()), strict=True)
        ]

    def start_scoring(self, rows: list[Row], groups: list[Group], step: int) -> Pending[list[Rollout]]:
        """Rewards have their own processes, so they work while the model does."""
        requests = [requests_for(self.encoder, row, group, step) for row, group in zip(rows, groups, strict=True)]
        pending = self.reward.scatter(RewardWorker.score, requests)

        def collect() -> list[Rollout]:
            rewards = self.tally.combine(requests, pending())
            texts = ([request.response for request in group] for group in requests)
            return list(map(Rollout, rows, groups, texts, rewards))

        return collect

    def check_all_see(self, path: Path) -> None:
        """Otherwise each node would quietly write its part of a checkpoint to its own disk."""
        for role in self.job.models.keys() & self.ranks.keys():
            if not all(seen := self.ranks[role].broadcast(RankContext.sees, path)):
                raise ConfigError(
                    f"{role} rank {seen.index(False)} cannot see {path}. "
                    "Set trainer.default_local_dir to a folder that all nodes share."
                )

    def describe_devices(self, role: str | None = None) -> list[str]:
        """Of one role, or of all pools."""
        pools = [self.ranks.get(role, self.ranks["actor"])] if role else list(self.ranks.values())
        return [device for ranks in pools for device in ranks.broadcast(RankContext.describe_device)]

    def take_memory_peaks(self) -> dict[str, float]:
        """Of the actor's fullest device, whichever role filled it."""
        peaks = self.ranks["actor"].broadcast(RankContext.take_memory_peaks)
        return {name: max(of_rank[name] for of_rank in peaks) for name in peaks[0]}

    def close(self) -> None:
        """Only after a run that went well: a rank that is stuck would never answer."""
        self.rollout.broadcast(Engine.close)
        for ranks in self.ranks.values():
            ranks.broadcast(RankContext.close)

    def _pool(self, role: str) -> Pool:
        return self.pools.get(role, self.pools["actor"])
