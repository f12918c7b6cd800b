"""Tests of flash attention. Without a GPU, the same operators run on the CPU's flash kernel."""

import json

import pytest
import torch
import transformers

from tests.support import gpu_stand_ins
from tests.support.comparison import assert_near_by_part, assert_run_equals_oracle, gradient_errors_by_part
from tests.support.formulas import Settings
from tests.support.oracle import Oracle
from tests.support.reading import prompts_of
from tests.support.runs import ACTOR, FSDP, MODEL, ROLLOUT, load_weights, read_lines
from tests.support.samples import EACH_FAMILY, GEOMETRY, RECORDS, needs_geometry, record, write_records
from workers import fast_paths
from workers.device import Device
from workers.models.attention.flash import FlashLayout
from workers.models.attention.packed import PackedLayout
from workers.models.feature_cache import FeatureCache
from workers.models.images import ImageEmbedder

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


def passed_checks():
    assert not fast_paths.failures()
    return [name for name in fast_paths._causes if name.startswith("flash attention")]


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
        inputs = [tensor.to(kind, copy=True).requires_grad_() for tensor in states]
        with gpu_stand_ins.flash_on_cpu():
            output = layout.of(groups, device).attend(0, *inputs, 0.2)
            results.append(torch.cat([output, *torch.autograd.grad(output, inputs, weights.to(kind))], dim=1))
    assert (results[0] - results[1]).norm() < bound * results[1].norm()


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_a_step_equals_the_oracle(train, checkpoint, as_a_gpu, family):
    with gpu_stand_ins.flash_on_cpu():
        run = train({**as_a_gpu, f"{MODEL}.path": checkpoint(family), f"{ACTOR}.use_kl_loss": True})
    assert passed_checks()
    assert_run_equals_oracle(run, Oracle(checkpoint(family), RECORDS, Settings(kl_coef=0.001)))


@pytest.mark.parametrize("family", EACH_FAMILY)
@pytest.mark.parametrize("freeze", ["[]", "[vision]", "[vision,aligner]"])
def test_the_tower_makes_one_call_per_block_for_all_images(check, one_step, checkpoint, as_a_gpu, family, freeze):
    job = check(one_step["data.train_files"], {f"{MODEL}.path": checkpoint(family), f"{MODEL}.freeze": freeze})
    source, calls = job.models["actor"].builder, []
    model, images = source.empty_model(), [image for prompt in prompts_of(job) for image in prompt.images]
    model.load_state_dict(load_weights(checkpoint(family)), strict=False, assign=True)

    def counted(*arguments, **keywords):
        calls.append(len(arguments[3]) - 1)
        return gpu_stand_ins._forward(*arguments, **keywords)

    embedder = ImageEmbedder(model, source, FeatureCache(2**30), Device.of_kind("cpu", None))
    with gpu_stand_ins.flash_on_cpu(forward=counted):
        alone = [embedder._embed([image]) for image in images[:2]]
        calls.clear()
        together = embedder._embed(images)
        assert len(calls) == len(embedder.family.layers(model)[0]) and min(calls) > 1
        alone += [embedder._embed([image]) for image in images[2:]]
    torch.testing.assert_close(together, [torch.cat(taps) for taps in zip(*alone, strict=True)])


@pytest.mark.slow
def test_bf16_passes_the_first_check_under_fsdp(train, checkpoint, as_a_gpu):
    with gpu_stand_ins.flash_on_cpu():
        run = train({**as_a_gpu, f"{FSDP}.mixed_precision.param_dtype": "bf16"})
    assert passed_checks()
    assert run.metrics[0]["training/rollout_probs_diff_mean"] < 0.01
    assert_near_by_part(run.gradients[0], Oracle(checkpoint(), RECORDS).step(run.rollouts())[0].gradients)


@needs_geometry
@pytest.mark.parametrize(
    "rows", [pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.exhaustive)]
)
def test_smolvlm_takes_a_step_on_real_problems_in_bf16(train, as_a_gpu, monkeypatch, tmp_path, rows):
    problems = read_lines(GEOMETRY / "problems.jsonl")[:rows]
    records = [
        record(
            problem["problem"],
            [{"bytes": (GEOMETRY / problem["images"][0]).read_bytes(), "path": None}],
            problem["answer"],
        )
        for problem in problems
    ]
    changes = {"data.train_files": write_records(tmp_path / "rows.parquet", records), "data.train_batch_size": rows}
    changes |= {f"{MODEL}.path": SMOLVLM, "data.max_pixels": 65536, "data.max_response_length": 12, f"{ROLLOUT}.n": 2}
    monkeypatch.setattr("workers.models.log_probs.has_fp32_matmul_output", lambda tensor: True)
    with gpu_stand_ins.flash_on_cpu(), gpu_stand_ins.wide_products_on_cpu(), gpu_stand_ins.TensorCores():
        run = train({**as_a_gpu, **changes, f"{FSDP}.mixed_precision.param_dtype": "bf16"})
    assert len(passed_checks()) == 2  # The tower's heads and the decoder's.

    def gradients_in(dtype):
        oracle = Oracle(SMOLVLM, records, dtype=dtype)
        oracle.processor = transformers.AutoProcessor.from_pretrained(run.folder / "final")  # With the pixel limit.
        oracle.actor.optimizer.step = lambda: None  # Only its gradients are compared.
        with gpu_stand_ins.TensorCores():
            return oracle.step(run.rollouts())[0].gradients

    # A trained tower is sensitive to rounding, so the measure is how far plain Transformers strays in bf16.
    exact = gradients_in(torch.float32)
    ours, plain = (
        gradient_errors_by_part(gradients, exact) for gradients in (run.gradients[0], gradients_in(torch.bfloat16))
    )
    print(ours, plain)
    assert ours.keys() == {"tower", "aligner", "decoder", "head"}
    assert all(ours[part] < 1.5 * plain[part] < 0.75 for part in ours), (ours, plain)


def in_base_two(*arguments, **keywords):
    output, sums, *rest = gpu_stand_ins._forward(*arguments, **keywords)
    return output, sums * 1.442695, *rest


def without_key_gradients(*arguments, **keywords):
    query, key, value = gpu_stand_ins._backward(*arguments, **keywords)
    return query, key * torch.nan, value


@pytest.mark.parametrize(
    ("fault", "named"), [({"forward": in_base_two}, "output"), ({"backward": without_key_gradients}, "key gradient")]
)
def test_a_faulty_kernel_is_recorded_and_the_run_takes_the_plain_path(
    train, checkpoint, as_a_gpu, caplog, fault, named
):
    with gpu_stand_ins.flash_on_cpu(**fault):
        run = train(as_a_gpu)
    causes = json.loads((run.folder / "manifest.json").read_text())["failed_fast_paths"]
    assert causes and all(name.startswith("flash attention") and name in caplog.text for name in causes)
    assert all(f"Its {named} is" in cause for cause in causes.values())
    assert_run_equals_oracle(run, Oracle(checkpoint(), RECORDS))


def test_the_key_turns_it_off(train, as_a_gpu):
    keys = {f"{MODEL}.override_config.attn_implementation": "sdpa"}
    train({**as_a_gpu, **keys, "algorithm": "ppo", "critic.model.override_config.attn_implementation": "eager"})
    assert not passed_checks()
