"""A training step of the real workers on the traced GPU, as the first of any number of ranks sees it."""

import dataclasses
import gc
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast
from unittest import mock

import numpy as np
import torch

from conf.schema import Config
from tests.support.traced_gpu.counts import Counts
from tests.support.traced_gpu.gpu import TracedGpu
from tests.support.traced_gpu.runtime import join_fake_ranks
from tests.support.traced_gpu.workload import Workload
from trainer.algorithms.loss_aggregation import LossNormalizer
from trainer.algorithms.objective import PolicyObjective
from trainer.layout.specs import micro_batch_limits, model_specs
from trainer.metrics.flops import FlopCount
from trainer.roles.engine_setup import EngineSetup
from trainer.roles.model_group import ModelWorkerGroup
from trainer.roles.weight_sync import WeightSync
from workers.actor import ActorWorker
from workers.batch import Group, Prompt, Response
from workers.cluster.group import Pending, WorkerGroup
from workers.cluster.worker_process import WorkerProcess
from workers.models.loading.builder import ModelBuilder
from workers.models.loading.meta_model import MetaModel
from workers.rank import ROLE, RankContext
from workers.ref import LoraRefWorker, RefWorker
from workers.rollout.engine import SamplingParams
from workers.rollout.native import engine as native_engine
from workers.rollout.native.engine import NativeEngine

PHASES = ("offload", "weight sync", "prefill", "decoding", "old log-probs", "reference", "update", "optimizer")


def trace_step(gpu: TracedGpu, workload: Workload) -> dict[str, Counts]:
    """The counts of one step, by phase."""
    return trace_steps(gpu, workload)[0]


def trace_steps(gpu: TracedGpu, *workloads: Workload) -> list[dict[str, Counts]]:
    """One step of each workload, on the first one's models. The others may differ from it in their prompts.

    A short step comes before them. It makes AdamW's state, and runs the checks of first use.
    """

    def read_zeros(source: ModelBuilder, name: str, shape: torch.Size, rows: slice = slice(None)) -> torch.Tensor:
        return torch.zeros(()).expand(shape)[rows]

    gc.disable()  # Or a peak would depend on when the collector happens to run.
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(ModelBuilder, "read", read_zeros):
        config = workloads[0].config(Path(folder))
        roles = _Roles(gpu, workloads[0], config)
        roles.run_step(1, dataclasses.replace(workloads[0], groups=1, mini_batches=1), response_length=4)
        length = config.data.max_response_length
        return [roles.run_step(step, workload, length) for step, workload in enumerate(workloads, 2)]


class _FirstRank:
    """A pool in which only rank 0 exists. All ranks' work has the same shapes, so its results stand for theirs."""

    def __init__(self, ranks: int) -> None:
        self.ranks, self.process = ranks, WorkerProcess(0)
        self.share = self.process.share

    def __len__(self) -> int:
        return self.ranks

    def send(self, action: str, role: str, arguments: Sequence[tuple[Any, ...]]) -> Pending[list[Any]]:
        result = getattr(self.process, action)(role, *arguments[0])
        return lambda: [result] * self.ranks


class _Roles:
    def __init__(self, gpu: TracedGpu, workload: Workload, config: Config) -> None:
        self.gpu, self.config = gpu, config
        pool = cast(Any, _FirstRank(workload.ranks))  # It has only what a step asks of a pool and an executor.
        self.workers = workers = pool.process.workers
        specs, limits = model_specs(config), micro_batch_limits(config)
        spec, rollout = specs["actor"], config.actor_rollout_ref.rollout
        meta_model = MetaModel(spec.builder())
        self.family, self.flops = meta_model.builder.pretrained.family, FlopCount(meta_model)

        WorkerGroup(ROLE, pool, RankContext, workload.ranks, spec.device, spec.config.feature_cache_gb)
        self.rank = workers[ROLE]
        self.rank._store = join_fake_ranks(workload.ranks)
        self._count_as("offload", self.rank, "acquire_device")

        engines = None
        if workload.generates:
            stop_tokens = [1]  # Every sampled token is 0.
            engines = WorkerGroup("rollout", pool, NativeEngine, spec, rollout, stop_tokens, False)
            self._count_as("prefill", native_engine, "prefill")
        optim = config.actor_rollout_ref.actor.optim
        actors = WorkerGroup("actor", pool, ActorWorker, spec, optim, rollout.temperature, {})
        self.actor = ModelWorkerGroup(actors, spec, pool, limits["old"], limits["actor"])
        self._count_as("optimizer", workers["actor"].backend.optimizer, "clip_gradients", "step")
        if engines:
            bucket_bytes = rollout.checkpoint_engine.update_weights_bucket_megabytes * 2**20
            plan = EngineSetup(NativeEngine, (), meta_model.shapes, set(meta_model.trained), bucket_bytes)
            self.sync_weights = WeightSync(plan, self.actor, engines)
        if config.needs_reference:
            worker = (LoraRefWorker,) if config.reference_is_actor else (RefWorker, specs["ref"], rollout.temperature)
            references = WorkerGroup("ref", pool, *worker)
            self.ref = ModelWorkerGroup(references, specs["ref"], pool, limits["ref"], limits["ref"])

    def _count_as(self, phase: str, owner: Any, *methods: str) -> None:
        for name in methods:
            setattr(owner, name, self.gpu.phase(phase)(getattr(owner, name)))

    def run_step(self, step: int, workload: Workload, response_length: int) -> dict[str, Counts]:
        """The workers' part of `PPOStep.train`, with no pass skipped."""
        gpu, data, actor = self.gpu, self.config.data, self.config.actor_rollout_ref.actor
        gpu.phases.clear()
        self.rank.enter_step(step)
        prompts = workload.prompts(self.family, data.max_prompt_length, step)
        if workload.generates:
            responses = self._generate(prompts[:: workload.ranks], step, response_length)  # Rank 0 trains on these.
        else:
            response = Response.sampled([0] * response_length, [0.0] * response_length, ())
            responses = (response,) * self.config.actor_rollout_ref.rollout.n
        groups, masks = [Group(prompt, responses) for prompt in prompts], [item.loss_mask for item in responses]
        with gpu.phase("old log-probs"):
            self.actor.infer(groups)
        if self.config.needs_reference:
            with gpu.phase("reference"):
                self.ref.infer(groups)
        size = workload.groups * workload.ranks
        zeros = [np.zeros(len(mask), np.float32) for mask in masks] * size
        normalizer = LossNormalizer.count(masks * size, masks * size, data.max_response_length)
        objective = PolicyObjective(actor, normalizer, masks * size, zeros, zeros, zeros)
        for start in range(0, len(groups), size):
            with gpu.phase("update"):
                result = self.actor.update(groups[start : start + size], objective, actor.optim.lr)
            assert result.applied
            counts = gpu.phases["update"]
            # Rank 0's cache misses stand for every rank's.
            counts.model_flops += self.flops.update_flops(result.micro_batches, result.cache_misses) / workload.ranks
            counts.micro_batches += len(result.micro_batches) * self.actor.spec.ranks_per_micro_batch // workload.ranks
        return {name: gpu.phases[name] for name in PHASES if name in gpu.phases}

    def _generate(self, prompts: list[Prompt], step: int, length: int) -> tuple[Response, ...]:
        """One group's responses. All groups' are alike."""
        rollout = self.config.actor_rollout_ref.rollout
        with self.gpu.phase("weight sync"):
            self.sync_weights()
        sampling = SamplingParams(rollout.n, length, 0, step, 0, rollout.temperature, rollout.top_k, rollout.top_p)
        with self.gpu.phase("decoding"):
            return self.workers["rollout"].generate(prompts, sampling)[0].responses
