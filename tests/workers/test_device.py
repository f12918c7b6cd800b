import contextlib
from collections import defaultdict

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from tests.support.comparison import assert_near_by_part
from tests.support.formulas import Settings
from tests.support.oracle import Oracle
from tests.support.runs import ACTOR, FSDP, MODEL, RANKS, ROLLOUT, SEQUENCE
from tests.support.samples import ALL_EXPERTS, FAMILIES, RECORDS
from trainer.cli.compose import compose_runs
from workers.device import worker_environment
from workers.training import loss_scale

HAS_GPU = torch.cuda.is_available()
DTYPE = f"{FSDP}.mixed_precision.param_dtype"
slow, needs_gpu = pytest.mark.slow, pytest.mark.skipif(not HAS_GPU, reason="no GPU")


def test_auto_takes_what_is_here():
    (config,) = compose_runs([])
    assert config.trainer.device == ("cuda" if HAS_GPU else "cpu")


@pytest.mark.parametrize("device", ["npu", pytest.param("gpu", marks=pytest.mark.skipif(HAS_GPU, reason="has a GPU"))])
def test_absent_hardware_is_refused(refused, device):
    assert f"This machine has no {device.upper()}; the driver finds only CPU" in refused({"device": device})


def test_npu_workers_get_their_environment_unless_the_user_set_it(monkeypatch):
    monkeypatch.setenv("HCCL_CONNECT_TIMEOUT", "7")
    assert worker_environment("npu", {}) == {
        "HCCL_CONNECT_TIMEOUT": "7",
        "HCCL_HOST_SOCKET_PORT_RANGE": "60000-60050",
        "HCCL_NPU_SOCKET_PORT_RANGE": "61000-61050",
        "RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": "1",
    }


@slow
@pytest.mark.parametrize(
    ("family", "dtype", "changes"),
    [
        *((ALL_EXPERTS if "moe" in family else family, "bf16", {}) for family in FAMILIES),
        (FAMILIES[0], "fp16", {}),
        (ALL_EXPERTS, "bf16", {RANKS: 2, SEQUENCE: 2, f"{FSDP}.mixed_precision.reduce_dtype": "bf16"}),
    ],
    ids=str,
)
@pytest.mark.parametrize("freeze", [(), pytest.param(("vision",), marks=pytest.mark.exhaustive)], ids=str)
def test_half_precision_stays_near_the_fp32_oracle(train, checkpoint, family, dtype, changes, freeze):
    """bf16 keeps 8 bits. A CPU computes in it only when told to."""
    changes = {**changes, f"{MODEL}.path": checkpoint(family), f"{MODEL}.freeze": f"[{','.join(freeze)}]"}
    run = train({DTYPE: dtype, f"{ACTOR}.use_kl_loss": True, **changes})
    (update,) = Oracle(checkpoint(family), RECORDS, Settings(freeze=freeze, kl_coef=0.001)).step(run.rollouts())
    engine = torch.tensor([value for line in run.rollouts() for value in line["rollout_log_probs"]])
    assert 1e-4 < (engine - torch.cat(update.log_probs)).abs().mean() < 0.1
    assert_near_by_part(run.gradients[0], update.gradients)
    assert run.metrics[0]["actor/grad_norm"] == pytest.approx(update.grad_norm, rel=0.1)
    assert {gradient.dtype for gradient in run.gradients[0].values()} == {torch.float32}


@slow
def test_an_fp16_overflow_costs_a_pass_and_not_the_update(train, monkeypatch):
    expected = train({DTYPE: "fp16"}).metrics[0]["actor/grad_norm"]
    monkeypatch.setattr(loss_scale, "FIRST_FP16_SCALE", 2.0**24)
    (record,) = train({DTYPE: "fp16"}).metrics
    assert record["actor/skipped_updates"] == 0
    assert record["actor/grad_norm"] == pytest.approx(expected, rel=0.01)


@contextlib.contextmanager
def watching(observe):
    """What `observe(module)` gives after each forward of each class of module."""
    seen = defaultdict(set)
    with register_module_forward_hook(lambda module, *_: seen[type(module).__name__].update(observe(module))):
        yield seen


@pytest.mark.parametrize("changes", [{}, pytest.param({f"{MODEL}.lora_rank": 2}, marks=slow)], ids=str)
def test_every_weight_computes_in_bf16_and_only_trained_ones_are_kept_in_fp32(train, checkpoint, changes, backends):
    with watching(lambda module: [weight.dtype for weight in module.parameters(recurse=False)]) as seen:
        train({DTYPE: "bf16", f"{MODEL}.path": checkpoint("tiny_qwen3vl_moe"), f"{ACTOR}.use_kl_loss": True, **changes})
    assert set().union(*seen.values()) == seen["Qwen3VLMoeTextExperts"] == {torch.bfloat16}
    assert len(backends) == (1 if changes else 2)  # Under LoRA the reference is no second model.
    for name, weight in (item for backend in backends for item in backend.weights.items()):
        assert weight.dtype == (torch.float32 if weight.requires_grad else torch.bfloat16), name
        assert not changes or weight.requires_grad == (".lora_" in name)


@slow
def test_bf16_master_weights(train):
    run = train({DTYPE: "bf16", f"{FSDP}.model_dtype": "bf16"})
    assert {gradient.dtype for gradient in run.gradients[0].values()} == {torch.bfloat16}


@slow
def test_full_determinism_reaches_pytorch(train):
    try:
        train({f"{FSDP}.full_determinism": True})
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)


@needs_gpu
@pytest.mark.parametrize(
    ("keys", "on_device"),
    [
        ([], ["weights", "moments"]),
        (["param_offload"], ["moments"]),
        (["optimizer_offload"], ["weights"]),
        (["param_offload", "optimizer_offload"], []),
        (["offload_policy"], []),
    ],
    ids=str,
)
def test_what_is_offloaded_is_off_the_gpu_during_generation(train, backends, keys, on_device):
    def places(module):
        if not backends or not backends[0].optimizer.adamw.state or torch.is_grad_enabled():
            return []
        moments = (state["exp_avg"] for state in backends[0].optimizer.adamw.state.values())
        held = {"weights": backends[0].weights.values(), "moments": moments}
        return [kind for kind, tensors in held.items() if any(tensor.is_cuda for tensor in tensors)] + ["generated"]

    changes = {
        "device": "gpu",
        "rollout": "native",
        DTYPE: "bf16",
        "trainer.total_training_steps": 2,
        f"{ROLLOUT}.n": 4,
    }
    with watching(lambda module: places(module) if isinstance(module, torch.nn.Embedding) else []) as seen:
        changes |= {f"{FSDP}.{key}": True for key in keys} | {"trainer.save_freq": 2}
        run = train(changes)
        backends.clear()
        train({**changes, "trainer.total_training_steps": 3}, into=run)
    assert seen["Embedding"] == {*on_device, "generated"}
    assert run.metrics[1]["actor/perf/max_memory_allocated_gb"] > 0
    assert run.metrics[1]["training/rollout_probs_diff_mean"] < 0.01
