"""Starts a worker group for each role that a job declares, and holds the driver's handles on them."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from conf.distillation_schema import TEACHER
from conf.errors import ConfigError
from conf.frozen import with_values
from trainer.job import Job
from trainer.layout.placement import pool_shapes
from trainer.layout.specs import micro_batch_limits, model_specs
from trainer.plan.layout_check import choose_settings
from trainer.rewards.aggregate import RewardAggregator
from trainer.rewards.requests import run_settings
from trainer.roles.data_loader import DataLoader
from trainer.roles.engine_setup import engine_setup
from trainer.roles.environment_group import EnvironmentGroup
from trainer.roles.model_group import ModelWorkerGroup
from trainer.roles.reward_group import RewardWorkerGroup
from trainer.roles.reward_model import ScalarHeadGroup, ServedGroup
from trainer.roles.rollout_group import RolloutWorkerGroup
from trainer.roles.teacher_group import TeacherGroup
from trainer.roles.weight_sync import WeightSync, init_weight_update_group
from workers.actor import ActorWorker
from workers.cluster.group import WorkerGroup, WorkerLauncher
from workers.cluster.worker_process import WorkerInfo
from workers.critic import CriticWorker
from workers.rank import ROLE, RankContext
from workers.ref import LoraRefWorker, RefWorker
from workers.reward.worker import RewardWorker
from workers.rollout.engine import Engine
from workers.specs.model import ModelSpec


class Roles:
    """The worker groups of one attempt at a run. Only the roles in `Config.roles` exist."""

    actor: ModelWorkerGroup
    ref: ModelWorkerGroup
    critic: ModelWorkerGroup
    teacher: TeacherGroup
    rollout: RolloutWorkerGroup
    reward: RewardWorkerGroup
    loader: DataLoader

    def __init__(self, job: Job, executor: WorkerLauncher, without: Collection[str] = ()) -> None:
        """Reserves the devices and creates the process groups. No model is loaded before `start`."""
        self.job = job
        self.executor = executor
        self.names = job.config.roles.difference(without)
        specs = model_specs(job.config)
        # Megatron overlaps communication with computing only if kernels start in order.
        variables = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if any(spec.megatron for spec in specs.values()) else {}
        self.pools = executor.model_pools(job.config.trainer.device, pool_shapes(job.config), variables)
        self.server: ServedGroup | None = None
        if "reward" in self.names:
            reward = job.config.reward
            self._reward_pool = executor.reward_pool(reward.num_workers, reward.num_gpus, reward.shares_devices)
            if not reward.serves_model:  # Otherwise they need the server's address.
                self.reward = self._create_reward_group()
        self.environments = EnvironmentGroup(job, executor) if job.environment and job.config.generates else None
        actor = specs["actor"]
        self.ranks = {
            role: WorkerGroup(ROLE, pool, RankContext, len(pool), actor.device, actor.config.feature_cache_gb)
            for role, pool in self.pools.items()
        }
        for ranks in self.ranks.values():
            ranks.wait_until_started()
            if len(ranks.pool) > 1:
                store = ranks.broadcast(RankContext.open_store, ranks.broadcast(RankContext.address))[0]
                ranks.broadcast(RankContext.init_process_group, store)
        if "rollout" in self.ranks:
            init_weight_update_group(self.ranks["actor"], self.ranks["rollout"])
        device_bytes = min(min(ranks.broadcast(RankContext.device_bytes)) for ranks in self.ranks.values())
        self.choices = choose_settings(job.config, job.all_models, job.prompts, device_bytes, job.reward_model)

    def start(self, on_start: Callable[[list[WorkerInfo]], None] = lambda _: None) -> None:
        """Loads the engine and the models. `on_start` is told about each role's workers once they are up."""
        config = with_values(self.job.config, self.choices)
        job, specs = replace(self.job, config=config), model_specs(config)
        temperature, limits = config.actor_rollout_ref.rollout.temperature, micro_batch_limits(config)

        def launch(role: str, factory: Callable[..., Any], *arguments: Any) -> WorkerGroup[Any]:
            workers = WorkerGroup(role, self._ranks_of(role).pool, factory, *arguments)
            on_start(workers.wait_until_started())
            return workers

        if config.reward.serves_model:
            self.server = ServedGroup(job, launch)
            self.reward = self._create_reward_group()
            self.reward.model = self.server
        if "reward" in self.names:
            # A reward that cannot load is refused before any model is, and one on a device takes its memory first.
            on_start(self.reward.workers.wait_until_started())
        if self.environments:
            on_start(self.environments.workers.wait_until_started())
        engine = None
        if "rollout" in self.names:  # The engine starts first, since it sizes its cache by the free memory.
            engine = engine_setup(job, min(self._ranks_of("rollout").broadcast(RankContext.device_bytes)))
            engines = launch("rollout", engine.worker, specs["actor"], *engine.arguments)
        workers = launch("actor", *self._actor_worker(specs["actor"], engine.merged_scales if engine else {}))
        model_group = functools.partial(ModelWorkerGroup, quadratic_share=job.pretrained.family.decoder.quadratic_share)
        self.actor = model_group(
            workers, specs["actor"], self.executor, limits["old"], limits["actor"], replays_routes=True
        )
        if engine:
            sync = WeightSync(engine, self.actor, engines)
            self.rollout = RolloutWorkerGroup(engines, engine, sync, config.is_deterministic, self.environments)
        if "ref" in self.names:
            if config.reference_is_actor:
                workers = launch("ref", LoraRefWorker)
            else:
                workers = launch("ref", RefWorker, specs["ref"], temperature)
            self.ref = model_group(workers, specs["ref"], self.executor, limits["ref"], limits["ref"])
        if "critic" in self.names:
            workers = launch("critic", CriticWorker, specs["critic"], config.critic.optim)
            self.critic = model_group(workers, specs["critic"], self.executor, limits["critic"], limits["critic"])
        if TEACHER in self.names:
            self.teacher = TeacherGroup(job, launch, self.executor)
        if config.reward.scores_with_model:
            self.reward.model = ScalarHeadGroup.start(job, launch, self.executor)
        self.loader = DataLoader(self.pools["actor"], config.data, job.make_encoder)

    @property
    def trained(self) -> dict[str, ModelWorkerGroup]:
        """The roles that have an optimizer, by name."""
        return {role: getattr(self, role) for role in self.job.models}

    @property
    def changed(self) -> dict[str, ModelWorkerGroup]:
        """The roles whose weights go into a checkpoint: those that train, and a reference that has moved."""
        return self.trained | ({"ref": self.ref} if "ref" in self.names and self.ref.version else {})

    def load(self, checkpoint: Path) -> None:
        """Loads the trained roles from a checkpoint's folder, and the reference if it had moved by then."""
        for role, workers in self.trained.items():
            workers.load(checkpoint / role)
        if "ref" in self.names and (checkpoint / "ref").exists():
            self.ref.load(checkpoint / "ref")

    def enter_step(self, step: int) -> None:
        """Tells every rank that a step begins, so that its feature cache can tell this step's images from older."""
        for ranks in self.ranks.values():
            ranks.broadcast(RankContext.enter_step, step)

    @contextlib.contextmanager
    def profiling(self, folder: Path) -> Iterator[None]:
        """Runs PyTorch's profiler on every rank, and writes one trace for each to `folder`."""
        for ranks in self.ranks.values():
            ranks.broadcast(RankContext.start_trace)
        yield
        for pool, ranks in self.ranks.items():
            ranks.broadcast(RankContext.finish_trace, folder, pool)

    def check_shared_file_system(self, path: Path) -> None:
        """Refuses the job unless every training rank sees `path`. A checkpoint would be scattered over local disks."""
        for role in self.job.models.keys() & self.ranks.keys():
            if not all(seen := self.ranks[role].broadcast(RankContext.path_exists, path)):
                raise ConfigError(
                    f"{role} rank {seen.index(False)} cannot see {path}. "
                    "Set trainer.default_local_dir to a folder that all nodes share."
                )

    def describe_devices(self, role: str | None = None) -> list[str]:
        """Returns the name of each device of one role, or of all pools."""
        pools = [self._ranks_of(role)] if role else list(self.ranks.values())
        return [device for ranks in pools for device in ranks.broadcast(RankContext.describe_device)]

    def take_memory_peaks(self) -> dict[str, float]:
        """Returns and resets the peak memory of the fullest device in the actor's pool, colocated roles included."""
        peaks = self.ranks["actor"].broadcast(RankContext.take_memory_peaks)
        return {name: max(rank_peaks[name] for rank_peaks in peaks) for name in peaks[0]}

    def failed_fast_paths(self) -> dict[str, str]:
        """Returns the cause of each fast path's failed check on any rank, by the path's name."""
        by_rank = (found for ranks in self.ranks.values() for found in ranks.broadcast(RankContext.failed_fast_paths))
        return {name: cause for found in by_rank for name, cause in found.items()}

    def close(self) -> None:
        """Shuts the engines and process groups down. Call it only after a good run: a stuck rank never answers."""
        if "rollout" in self.names:
            self.rollout.workers.broadcast(Engine.close)
        if self.server:
            self.server.close()
        if self.environments:
            self.environments.close()
        for ranks in self.ranks.values():
            ranks.broadcast(RankContext.close)

    def _actor_worker(self, spec: ModelSpec, merged_scales: dict[str, float]) -> tuple[Any, ...]:
        """Returns the class of the actor's workers, followed by its constructor's arguments."""
        roles = self.job.config.actor_rollout_ref
        return ActorWorker, spec, roles.actor.optim, roles.rollout.temperature, merged_scales

    def _create_reward_group(self) -> RewardWorkerGroup:
        job, config = self.job, self.job.config.reward
        settings = run_settings(job.config, job.total_steps, job.columns, job.encoder.control_token_ids)
        if self.server:
            settings = replace(settings, served_model=self.server.model)
        workers = WorkerGroup(
            "reward", self._reward_pool, RewardWorker, config, settings, job.encoder.tokenizer.backend_tokenizer
        )
        return RewardWorkerGroup(workers, job.encoder, RewardAggregator(job.rewards, config.fallback_score), job.config)

    def _ranks_of(self, role: str) -> WorkerGroup[RankContext]:
        """Returns the ranks of the role's own pool, or the actor's if it is colocated."""
        return self.ranks.get(role, self.ranks["actor"])
