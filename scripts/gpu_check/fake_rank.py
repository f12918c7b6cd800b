"""Runs the first rank of a published 8-GPU layout alone on one GPU, and compares its peak memory with the plan.

The kernels and memory are real. PyTorch's fake process group replaces the other ranks, so times omit communication.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from conf.frozen import with_values
from conf.schema import Config
from scripts.benchmarks.stock import LR, ROLES, Batch, Case, Inputs, Work, configure, write_config
from scripts.benchmarks.workloads import Workload
from scripts.gpu_check.machine import GIB, Machine, expect
from scripts.gpu_check.published import architecture
from scripts.gpu_check.runner import Figures
from trainer.layout.specs import micro_batch_limits, model_specs
from trainer.metrics.flops import FlopCount
from trainer.plan.layout_check import LayoutCheck
from workers.actor import ActorWorker
from workers.cluster.worker_process import WorkerProcess
from workers.models.loading.builder import ModelBuilder
from workers.models.loading.meta_model import MetaModel
from workers.object_ref import LocalRef
from workers.rank import ROLE, RankContext
from workers.training.balance import dispatch

RANKS = 8
GROUPS_AT_ONCE, MICRO_BATCHES = 2, 2  # The second micro-batch is the first that begins with whole gradients.
# A plan that is too low lets a job run out of memory. One that is too high is only reported.
MAX_PEAK_OVER_PLAN = 1.1


def against_plan(machine: Machine, name: str) -> Iterator[Figures]:
    """Times an update on the first rank, and fails if its peak memory is too far above the plan's estimate."""
    model, folder = name.replace("plan_", "qwen3vl_"), machine.scratch / name
    write_config(folder, architecture(machine, model))
    workload = Workload(machine.pick(768, 64), n=5, response_length=1, frozen_tower=False, on_gpu=machine.on_gpu)
    case = Case(folder, workload, GROUPS_AT_ONCE * MICRO_BATCHES, repeats=1, dtype="bf16")
    config = _layout(machine, case, model)
    spec, limit = model_specs(config)["actor"], micro_batch_limits(config)["actor"]
    meta_model = MetaModel(spec.builder())
    inputs = Inputs(config, meta_model.builder.pretrained)

    # The plan expects a full micro-batch, so the responses are made as long as that allows.
    limit = replace(limit, tokens=limit.tokens * spec.sequence_size)
    prompt = len(inputs.prompts(next(case.batches(seed=0)))[0])
    length = (limit.tokens // GROUPS_AT_ONCE - prompt) // workload.n
    config = with_values(config, {"data.max_response_length": length})
    case = replace(case, workload=replace(workload, response_length=length))
    layout = LayoutCheck(config, {"actor": meta_model}, prompt)
    config = with_values(config, layout.choices)
    planned = layout.memory().pools["actor"].phases["actor"].total / GIB
    yield {"planned_gib": planned}
    machine.require_memory(planned)

    actor, flops = _start_first_rank(machine, config), []

    def update(batch: Batch) -> Work:
        (micro_batches,) = dispatch(inputs.groups(batch), 1, limit, spec.config.share_prefix)
        flops.append(
            FlopCount(meta_model).update_flops([micro_batch.groups for micro_batch in micro_batches], [])
            / spec.sequence_size
        )
        objective = inputs.objective(batch)
        micro_batches = [
            replace(micro_batch, objective=objective.select(micro_batch.responses)) for micro_batch in micro_batches
        ]
        return lambda: expect(actor.update(LocalRef(micro_batches), LR).applied, "The gradient was not finite.")

    # In PyTorch 2.11 the fake group leaves these two outputs unwritten, and a NaN there would skip AdamW's step.
    with mock.patch.multiple(dist, reduce_scatter_tensor=_copy_local_slice, all_to_all_single=_copy_local_slice):
        seconds = case.seconds(update, seed=0)  # The second update is the first that begins with AdamW's moments.
    yield {"update_s": seconds, "tflops": flops[-1] / seconds / 1e12}
    if peak := machine.take_peak_gib():
        yield {"peak_gib": peak, "peak_over_plan": peak / planned}
        expect(peak <= MAX_PEAK_OVER_PLAN * planned, f"It took {peak:.1f} GiB, and the plan expects {planned:.1f}.")


def _layout(machine: Machine, case: Case, model: str) -> Config:
    """Returns the config with the model's default GPU layout. A CPU has none, so a rehearsal uses the GPU's too."""
    changes: dict[str, object] = {"model": model, "device": "gpu", "trainer.n_gpus_per_node": RANKS}
    changes |= {f"{ROLES}.rollout.n": case.workload.n, f"{ROLES}.actor.use_dynamic_bsz": True}
    config = configure(case, changes | {f"{ROLES}.actor.ppo_max_token_len_per_gpu": machine.pick(8192, 256)})
    config = with_values(config, {"trainer.device": machine.device.kind})
    return config


def _start_first_rank(machine: Machine, config: Config) -> ActorWorker:
    """Returns rank 0's actor, with random weights, in a fake process group."""

    def read_random(_: ModelBuilder, name: str, shape: torch.Size, rows: slice = slice(None)) -> Tensor:
        noise = 0.02 * torch.randn(len(range(shape[0])[rows]), *shape[1:], device=machine.device.kind)
        return noise + 1 if "norm" in name and name.endswith("weight") else noise

    process, spec = WorkerProcess(rank=0), model_specs(config)["actor"]
    process.workers[ROLE] = rank = RankContext(process, RANKS, spec.device, spec.config.feature_cache_gb)
    rank._store = FakeStore()  # A rank that has a store skips the rendezvous.
    dist.init_process_group("fake", store=rank._store, rank=0, world_size=RANKS)
    with mock.patch.object(ModelBuilder, "read", read_random):
        return ActorWorker(process, spec, config.actor_rollout_ref.actor.optim, 1.0, {})


def _copy_local_slice(output: Tensor, input: Tensor, *_: Any, **__: Any) -> None:
    output.view(-1).copy_(input.view(-1)[: output.numel()])
