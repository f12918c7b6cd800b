"""Trains a tiny model for two steps in bf16, and compares each with the oracle: plain Transformers in fp32 on CPU."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import trainer.run.launch
from scripts.gpu_check.machine import Machine, expect, use_cpu_shims
from scripts.gpu_check.routing import Routes, collecting_routes, following_routes
from scripts.gpu_check.runner import Figures, Skip
from scripts.gpu_check.stages import SGLANG_PYTHON
from scripts.gpu_check.tiny_job import DENSE, LOG_PROB_BOUND, MOE, engine_error, tiny_job
from tests.support import megatron_runs as megatron
from tests.support.comparison import BOUND, HALF_PRECISION_BOUND, gradient_errors_by_part
from tests.support.formulas import Settings
from tests.support.oracle import Oracle
from tests.support.ranks import run_on_forked_ranks
from tests.support.runs import ACTOR, FSDP, MODEL, RANKS, ROLLOUT, SEQUENCE, run_in_process
from tests.support.samples import RECORDS, write_adapter
from workers.training.dcp import WEIGHTS

STEPS, KL_COEFFICIENT = 2, 0.001
# The limit on the relative error of the gradient norm before clipping. Clipping would hide a wrong scale from the
# comparison of each part's gradients.
GRAD_NORM_BOUND = 0.1


@dataclass(frozen=True)
class Variant:
    """The model and settings of one training stage."""

    family: str = DENSE
    changes: dict[str, Any] = field(default_factory=dict)
    executor: str = "inline"  # Or `ray`, or `forked`: ranks that share one GPU and talk over NCCL, without Ray.
    freeze: tuple[str, ...] = ()
    lora: bool = False
    resumes: bool = False  # Each step is then a run of its own.
    gpus: int = 1


def variants(gpus: int) -> dict[str, Variant]:
    """Returns the variant of each training stage, by the stage's name."""
    offload = {f"{FSDP}.{what}_offload": True for what in ("param", "optimizer")}
    offload["actor_rollout_ref.ref.fsdp_config.param_offload"] = True
    separate_pools = {RANKS: 1, "actor_rollout_ref.hybrid_engine": False, f"{ROLLOUT}.n_gpus_per_node": 1}
    in_bf16, two_at_once = {f"{megatron.MEGATRON}.dtype": "bf16"}, {f"{ACTOR}.ppo_micro_batch_size_per_gpu": 2}
    on_host: dict[str, Any] = {f"{megatron.MEGATRON}.{what}_offload": True for what in ("param", "grad", "optimizer")}
    for name in ("optimizer_cpu_offload", "use_precision_aware_optimizer", "overlap_cpu_optimizer_d2h_h2d"):
        on_host[f"{megatron.OPTIMIZER}.{name}"] = True
    on_host[f"{megatron.OPTIMIZER}.optimizer_offload_fraction"] = 1
    # The plan finds room for everything beside a tiny model, so what it would choose for a large one is typed.
    reshard, no_sync = f"{FSDP}.reshard_after_forward", f"{FSDP}.use_no_sync_for_gradient_accumulation"
    leanest = {f"{MODEL}.enable_gradient_checkpointing": True, reshard: True, no_sync: False}
    one_layer = {f"{MODEL}.gradient_checkpointing_layers": 1}
    small_buckets = {f"{megatron.MEGATRON}.override_ddp_config.bucket_size": 20000}
    small_engine = {f"{ROLLOUT}.gpu_memory_utilization": 0.3, f"{ROLLOUT}.max_num_seqs": 16}
    sglang = {"rollout": "sglang"} | ({f"{ROLLOUT}.python": str(SGLANG_PYTHON)} if SGLANG_PYTHON.exists() else {})
    vllm_tp2 = {"rollout": "vllm", RANKS: 2, f"{ROLLOUT}.tensor_model_parallel_size": 2}
    return {
        **{
            family: Variant(family)
            for family in (DENSE, MOE, "tiny_qwen25vl", "tiny_smolvlm", "tiny_qwen35", "tiny_gemma3")
        },
        "frozen_tower": Variant("tiny_qwen25vl", freeze=("vision",)),
        "lora": Variant(lora=True),
        "offload": Variant(changes=offload),
        "offload_policy": Variant(changes={f"{FSDP}.offload_policy": True}),
        "resume": Variant(resumes=True),
        "accumulation": Variant(changes={reshard: False} | one_layer | two_at_once),
        "one_rank_fsdp": Variant(changes=leanest | two_at_once),
        "ranks_no_sync": Variant(DENSE, {RANKS: 2, reshard: False, no_sync: True} | one_layer | two_at_once, "forked"),
        "ranks_hybrid": Variant(DENSE, {RANKS: 4, f"{FSDP}.fsdp_size": 2} | leanest | two_at_once, "forked"),
        "ranks_ulysses": Variant(MOE, {RANKS: 4, SEQUENCE: 2} | leanest, "forked"),
        "ranks_offload": Variant(DENSE, {RANKS: 2} | offload, "forked"),
        "ranks_apart": Variant(DENSE, separate_pools, "forked"),
        "megatron_tp_pp": Variant(DENSE, megatron.layout(4, tp=2, pp=2) | in_bf16 | two_at_once, "forked"),
        "megatron_ep": Variant(MOE, megatron.layout(2, ep=2) | in_bf16 | on_host | one_layer, "forked"),
        "megatron_dp": Variant(MOE, megatron.layout(2) | in_bf16 | small_buckets | two_at_once, "forked"),
        "ray": Variant(DENSE, {RANKS: 1}, "ray"),
        "all_gpus": Variant(DENSE, {RANKS: gpus}, "ray", gpus=2),
        "vllm": Variant(DENSE, {"rollout": "vllm"} | small_engine),
        "vllm_tp2": Variant(DENSE, vllm_tp2 | small_engine, "ray", gpus=2),
        "sglang": Variant(DENSE, sglang | small_engine),
    }


def against_oracle(machine: Machine, name: str) -> Iterator[Figures]:
    """Trains the named variant, yields its errors against the oracle, and fails if any is over its bound."""
    variant, folder = variants(machine.gpus)[name], machine.scratch / name
    if machine.gpus < variant.gpus:
        raise Skip(f"It needs {variant.gpus} GPUs, and this machine has {machine.gpus}.")
    with tiny_job(machine, folder, variant.family) as settings, collecting_routes() as routes:
        adapter = write_adapter(folder / "adapter", folder / "model", "all") if variant.lora else None
        settings |= {f"{MODEL}.lora_adapter_path": adapter, f"{MODEL}.freeze": f"[{','.join(variant.freeze)}]"}
        settings |= {f"{ACTOR}.use_kl_loss": True, f"{ACTOR}.kl_loss_coef": KL_COEFFICIENT, "trainer.save_freq": 1}
        settings |= {f"{ACTOR}.router_replay.mode": "R3"} if variant.family == MOE else {}
        for steps in range(1 if variant.resumes else STEPS, STEPS + 1):
            run = _train(machine, variant, folder / "run", settings | {"trainer.total_training_steps": steps})
    oracle = Oracle(folder / "model", RECORDS, Settings(freeze=variant.freeze, kl_coef=KL_COEFFICIENT), adapter=adapter)
    errors = _errors(megatron.with_gradients(run), oracle, routes)
    yield errors
    bounds = {"engine_log_prob_error": LOG_PROB_BOUND, "grad_norm_error": GRAD_NORM_BOUND, "adamw_error": BOUND}
    over = [
        f"{kind} is {error:.2g}, over {bound:g}"
        for kind, error in errors.items()
        if not error <= (bound := bounds.get(kind, HALF_PRECISION_BOUND))
    ]
    expect(not over, f"The run differs from the oracle: {'; '.join(over)}.")


def _train(machine: Machine, variant: Variant, folder: Path, settings: dict[str, Any]) -> Any:
    settings = settings | variant.changes
    if variant.executor != "inline" and not machine.on_gpu:
        hook = f"{use_cpu_shims.__module__}.{use_cpu_shims.__name__}"
        settings["ray_kwargs.ray_init.runtime_env.worker_process_setup_hook"] = hook
    with raising_failures():
        if variant.executor == "forked":
            run = run_on_forked_ranks(folder, settings)
        else:
            run = run_in_process(folder, settings | {"trainer.executor": variant.executor}, [])
    expect(run.status == 0, "The run's arguments were refused. The log says why.")
    failed = json.loads((folder / "manifest.json").read_text())["failed_fast_paths"]
    expect(not failed, f"The run took the plain path in place of these: {failed}")
    return run


@contextlib.contextmanager
def raising_failures() -> Iterator[None]:
    """Raises what made a training run fail. The trainer's `main` only prints that, and returns a status."""
    errors: list[Exception] = []
    launch = trainer.run.launch.launch

    def launch_and_record(*arguments: Any) -> None:
        try:
            launch(*arguments)
        except Exception as error:
            errors.append(error)

    with mock.patch.object(trainer.run.launch, "launch", launch_and_record):
        yield
    if errors:
        raise errors[0]


def _errors(run: Any, oracle: Any, routes: list[Routes]) -> dict[str, float]:
    """Returns the largest value of each kind of error over the steps.

    The oracle starts each step from the run's own weights, so that rounding does not add up. A plain AdamW that is
    given the run's gradients must arrive at those weights.
    """
    expect(len(run.metrics) == STEPS, f"The run made {len(run.metrics)} steps, not {STEPS}.")
    weights: dict[str, Tensor] = oracle.actor.trained
    copies = {name: weight.detach().clone() for name, weight in weights.items()}
    adamw, by_step = torch.optim.AdamW(copies.values(), oracle.settings.lr), []
    for step, (record, gradients) in enumerate(zip(run.metrics, run.gradients, strict=True), 1):
        lines, saved = run.rollouts(step), megatron.stored(run.folder / f"global_step_{step}/actor", WEIGHTS)
        errors = {"engine_log_prob_error": engine_error(lines, oracle)}
        with following_routes(oracle, routes[step - 1]):
            (update,) = oracle.step(lines)
        by_part = gradient_errors_by_part(gradients, update.gradients)
        errors |= {f"{part}_gradient_error": error for part, error in by_part.items()}
        errors["grad_norm_error"] = abs(record["actor/grad_norm"] / update.grad_norm - 1)
        for name, weight in weights.items():
            copies[name].grad = gradients[name]
            weight.detach().copy_(saved[name])
        adamw.step()
        errors["adamw_error"] = _largest([(copy - saved[name]).abs().max().item() for name, copy in copies.items()])
        by_step.append(errors)
    return {kind: _largest([errors[kind] for errors in by_step]) for kind in by_step[0]}


def _largest(values: list[float]) -> float:
    """Returns the maximum, or NaN if any value is NaN, which Python's `max` does not guarantee."""
    return torch.tensor(values).max().item()
