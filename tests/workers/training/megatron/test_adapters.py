"""Compares LoRA under the real Megatron-Core with plain PEFT."""

import contextlib

import pytest
import safetensors.torch
import torch

from tests.support.comparison import assert_near_by_part, assert_run_equals_oracle, assert_same_run
from tests.support.formulas import Settings
from tests.support.megatron_runs import (
    MEGATRON,
    Gauge,
    layout,
    needs_megatron,
    stored,
    with_gradients,
    write_uneven_adapter,
)
from tests.support.oracle import Oracle
from tests.support.ranks import ForkedExecutor
from tests.support.reading import checked_job
from tests.support.runs import ACTOR, MODEL, RANKS, ROLLOUT
from tests.support.samples import RECORDS, write_adapter
from trainer.layout.specs import model_specs
from trainer.plan.footprints import stage_parameters
from trainer.plan.models import ModelSize
from trainer.roles.worker_groups import Roles
from workers.cluster.group import WorkerGroup

pytestmark = needs_megatron
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive

DENSE, MOE, OLDER = "tiny_qwen3vl", "tiny_qwen3vl_moe", "tiny_qwen25vl"
STEPS, MICRO = "trainer.total_training_steps", f"{ACTOR}.ppo_micro_batch_size_per_gpu"
TWO_STEPS = {STEPS: 2, "trainer.save_freq": 1, f"{ACTOR}.use_kl_loss": True, f"{ACTOR}.kl_loss_coef": 0.3}
OFFLOAD = {f"{MEGATRON}.{name}_offload": True for name in ("param", "grad", "optimizer")}
SMALL_BUCKETS = {f"{MEGATRON}.override_ddp_config.bucket_size": 500}


@pytest.fixture
def adapted(checkpoint, tmp_path):
    """Returns the settings that start from a stored adapter, and their oracle."""

    def start(family, parts=None):
        base, folder = checkpoint(family), tmp_path / "adapter"
        adapter = write_adapter(folder, base, parts) if parts else write_uneven_adapter(folder, base)
        oracle = Oracle(base, RECORDS, Settings(kl_coef=0.3), adapter=adapter)
        return {f"{MODEL}.path": base, f"{MODEL}.lora_adapter_path": adapter, **TWO_STEPS}, oracle

    return start


@pytest.mark.parametrize(
    ("family", "parts", "changes"),
    [
        pytest.param(DENSE, None, layout(4, tp=2, pp=2) | OFFLOAD | {MICRO: 3}, marks=exhaustive, id="tp2_pp2"),
        pytest.param(MOE, None, layout(4, tp=2, cp=2, ep=2, etp=2), marks=exhaustive, id="tp2_cp2_ep2_etp2"),
        pytest.param(OLDER, None, layout(4, tp=4), marks=exhaustive, id="tp4_two_key_heads"),
        pytest.param(DENSE, None, layout(3) | SMALL_BUCKETS | {MICRO: 1}, marks=exhaustive, id="dp3"),
        pytest.param(DENSE, "vision", layout(4, tp=2, pp=2) | {MICRO: 1}, marks=exhaustive, id="tower_only"),
        pytest.param(
            DENSE,
            "language",
            layout(2, tp=2) | {"actor_rollout_ref.ref.nnodes": 1, f"{MODEL}.enable_gradient_checkpointing": False},
            marks=exhaustive,
            id="reference_apart",
        ),
    ],
)
def test_going_on_from_an_adapter(train, adapted, family, parts, changes):
    settings, oracle = adapted(family, parts)
    run = train(settings | changes)
    assert run.metrics[0]["actor/kl_loss"] > 1e-3
    assert_run_equals_oracle(with_gradients(run), oracle)
    assert all(".lora_" in name for name in stored(run.folder / "global_step_2/actor", "model."))


@exhaustive
def test_new_adapters_start_as_under_fsdp(train, checkpoint):
    lora = {f"{MODEL}.lora.rank": 3, f"{MODEL}.lora.alpha": 12}  # As verl spells them under Megatron.
    untrained = train({**lora, f"{ACTOR}.optim.lr": 0}).folder / "final/adapter"
    run = train({**lora, **TWO_STEPS, **layout(4, tp=2, pp=2)})
    oracle = Oracle(checkpoint(), RECORDS, Settings(kl_coef=0.3), adapter=untrained)
    assert_run_equals_oracle(with_gradients(run), oracle)
    files = [folder / "adapter_model.safetensors" for folder in (untrained, run.folder / "final/adapter")]
    assert safetensors.torch.load_file(files[0]).keys() == safetensors.torch.load_file(files[1]).keys()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        pytest.param({}, layout(2, tp=2), marks=slow, id="from_fsdp"),
        pytest.param(layout(4, tp=2), {RANKS: 2}, marks=exhaustive, id="to_fsdp"),
    ],
)
def test_resuming_under_the_other_backend(train, adapted, before, after):
    settings, oracle = adapted(MOE)
    resumed = train(settings | after, into=train(settings | before | {STEPS: 1}))
    resumed.update_log_probs = []  # Only those of the second step were seen.
    assert_run_equals_oracle(with_gradients(resumed), oracle)


@exhaustive
def test_half_precision_resumes_exactly(train, adapted):
    settings, oracle = adapted(DENSE)
    settings |= {**layout(4, tp=2), **OFFLOAD, f"{MEGATRON}.dtype": "bf16"}
    run = with_gradients(train(settings | {STEPS: 1}))
    (update,) = oracle.step(run.rollouts())
    assert_near_by_part(run.gradients[0], update.gradients)
    assert_same_run(train(settings, into=run), train(settings))


@exhaustive
def test_a_critic_with_adapters_learns_as_under_fsdp(train):
    settings = {"algorithm": "ppo", "critic.model.lora_rank": 2, STEPS: 3, "trainer.save_freq": 1}
    expected = with_gradients(train(settings)).critic_gradients[2]
    actual = with_gradients(train(settings | layout(4, tp=2, pp=2))).critic_gradients[2]
    assert all(gradient.any() for name, gradient in actual.items() if "language" in name)
    assert_near_by_part(actual, expected, bound=1e-3)


@exhaustive
def test_the_base_has_no_gradients_or_moments_as_the_plan_says(one_step):
    changes = {**layout(4, tp=2, pp=2), f"{MEGATRON}.dtype": "bf16", f"{MODEL}.lora_rank": 8}
    job = checked_job(one_step | changes)
    with contextlib.closing(ForkedExecutor()) as executor:
        roles = Roles(job, executor)
        roles.start()
        gauge = WorkerGroup("gauge", roles.pools["actor"], Gauge)
        gauge.wait_until_started()
        held = gauge.broadcast(Gauge.count)
    for stage, counts in enumerate(held[::2]):
        planned, _ = stage_parameters(model_specs(job.config)["actor"], ModelSize(job.models["actor"]), stage)
        assert counts["dtypes"] == {torch.bfloat16}
        assert counts["weights"] == pytest.approx(planned.total)
        assert counts["masters"] == pytest.approx(planned.trained)
        assert planned.trained <= counts["gradients"] < 1.1 * planned.trained  # Megatron pads its buffers.


@pytest.mark.parametrize(
    ("engine", "parts"),
    [
        pytest.param("vllm", "decoder", marks=[exhaustive, pytest.mark.backend("vllm")], id="vllm_applies_it"),
        pytest.param("sglang", None, marks=[exhaustive, pytest.mark.backend("sglang")], id="sglang_gets_it_merged"),
    ],
)
def test_with_a_real_engine(train, adapted, engine, parts):
    settings, oracle = adapted(DENSE, parts)
    run = train(settings | layout(2, tp=2) | OFFLOAD | {"rollout": engine, f"{ROLLOUT}.tensor_model_parallel_size": 2})
    assert_run_equals_oracle(with_gradients(run), oracle)
