"""The GPU's attention. Without a GPU, the same operators run on the CPU's flash kernel."""

import pytest
import torch

from tests.support import gpu_stand_ins
from tests.support.comparison import assert_run_equals_oracle
from tests.support.formulas import Settings
from tests.support.oracle import Oracle
from tests.support.runs import ACTOR, FSDP, MODEL
from tests.support.samples import EACH_FAMILY, RECORDS
from workers.device import Device
from workers.models.attention import PackedLayout
from workers.models.flash import FlashLayout, check_against_portable

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


@pytest.fixture(autouse=True)
def unchecked():
    check_against_portable.cache_clear()


@pytest.fixture
def as_a_gpu(monkeypatch):
    monkeypatch.setattr(Device, "has_flash", True)
    return {"device": "cpu"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("groups", [[(5, [3, 0, 7]), (1, [1]), (4, [0]), (300, [270, 2])], [(6, [])], [(1, [0])]])
def test_it_equals_the_portable_path(device, groups):
    torch.manual_seed(0)
    dtype, bound = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 0.02)
    tokens = sum(prompt + sum(responses) for prompt, responses in groups)
    *states, weights = (torch.randn(tokens, heads, 32).to(device, dtype) for heads in (4, 2, 2, 4))
    results = []
    for layout, kind in ((FlashLayout, dtype), (PackedLayout, torch.float32)):
        inputs = [own.to(kind, copy=True).requires_grad_() for own in states]
        with gpu_stand_ins.flash_on_cpu():
            output = layout.of(groups, device).attend(0, *inputs, 0.2)
            results.append(torch.cat([output, *torch.autograd.grad(output, inputs, weights.to(kind))], dim=1))
    assert (results[0] - results[1]).norm() < bound * results[1].norm()


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_a_step_equals_the_oracle(train, checkpoint, as_a_gpu, family):
    with gpu_stand_ins.flash_on_cpu():
        run = train({**as_a_gpu, f"{MODEL}.path": checkpoint(family), f"{ACTOR}.use_kl_loss": True})
    assert check_against_portable.cache_info().hits
    assert_run_equals_oracle(run, Oracle(checkpoint(family), RECORDS, Settings(kl_coef=0.001)))


@pytest.mark.slow
def test_bf16_passes_the_first_check_under_fsdp(train, as_a_gpu):
    with gpu_stand_ins.flash_on_cpu():
        run = train({**as_a_gpu, f"{FSDP}.mixed_precision.param_dtype": "bf16"})
    assert check_against_portable.cache_info().hits
    assert run.metrics[0]["training/rollout_probs_diff_mean"] < 0.01


def test_the_first_check_may_fall_inside_a_recomputed_layer():
    states = [torch.randn(9, 2, 32, requires_grad=True) for _ in range(3)]
    layout = FlashLayout.of([(4, [5])], "cpu")
    with gpu_stand_ins.flash_on_cpu():
        torch.utils.checkpoint.checkpoint(layout.attend, 0, *states, 0.2, use_reentrant=False).sum().backward()
    assert states[2].grad.sum().item() == pytest.approx(9 * 2 * 32)


def in_base_two(*arguments, **keywords):
    output, sums, *rest = gpu_stand_ins._forward(*arguments, **keywords)
    return output, sums * 1.442695, *rest


def without_key_gradients(*arguments, **keywords):
    query, key, value = gpu_stand_ins._backward(*arguments, **keywords)
    return query, key * torch.nan, value


@pytest.mark.parametrize(
    ("fault", "named"), [({"forward": in_base_two}, "output"), ({"backward": without_key_gradients}, "key gradient")]
)
def test_a_faulty_kernel_stops_the_run_and_the_named_key_avoids_it(train, as_a_gpu, capsys, fault, named):
    with gpu_stand_ins.flash_on_cpu(**fault):
        run = train(as_a_gpu, status=1)
        message = capsys.readouterr().err
        assert f"Flash attention's {named} is" in message and not run.gradients
        assert f"{MODEL}.override_config.attn_implementation=sdpa" in message
        portable = {**as_a_gpu, "algorithm": "ppo", f"{MODEL}.override_config.attn_implementation": "sdpa"}
        train(portable, status=1)
        train({**portable, "critic.model.override_config.attn_implementation": "eager"})
