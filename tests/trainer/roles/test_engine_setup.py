"""What is decided about the engine before it starts."""

import math

import pytest

from conf.errors import ConfigError
from tests.support.reading import checked_job
from tests.support.runs import MODEL, RANKS, ROLLOUT, as_arguments
from tests.support.samples import write_adapter
from trainer.cli.compose import compose_runs
from trainer.roles.engine_setup import engine_setup
from workers.rollout.capabilities import EXTERNAL_ENGINES
from workers.rollout.servers.options import with_user_options

TP = f"{ROLLOUT}.tensor_model_parallel_size"
# A running cluster's nodes are not asked for the engine before it is joined.
ELSEWHERE = {"ray_kwargs.ray_init.address": "127.0.0.1:1"}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"device": "cpu"}, "native"),
        ({"device": "gpu"}, "vllm"),
        ({"device": "npu"}, "vllm"),
        ({"device": "gpu", "recipe": "smoke"}, "native"),
        ({"device": "gpu", "recipe": "smoke", "rollout": "sglang"}, "sglang"),
        ({"device": "cpu", f"{ROLLOUT}.name": "vllm"}, "vllm"),
    ],
    ids=str,
)
def test_the_default_engine_follows_the_device(settings, expected):
    (config,) = compose_runs(as_arguments(settings))
    assert config.actor_rollout_ref.rollout.name == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({TP: 2}, f"{TP}=1"),
        ({TP: 3, RANKS: 12}, "does not divide the attention heads, 4"),
        ({TP: 2, RANKS: 3, "trainer.nnodes": 2}, "nor is a multiple of the ranks of a node, 3"),
        ({f"{ROLLOUT}.temperature": 3}, "temperature up to 2"),
        ({"rollout": "sglang", f"{ROLLOUT}.repetition_penalty": 3}, "repetition_penalty up to 2"),
        ({"device": "npu", f"{ROLLOUT}.sleep_level": 2}, "deep sleep drops tensors"),
        ({"data.max_response_length": 4096}, "max_model_len=4096, which cuts"),
        ({f"{ROLLOUT}.max_model_len": 50}, "leaves no room to answer a prompt of"),
        ({f"{ROLLOUT}.python": "/no/python", "ray_kwargs.ray_init.address": None}, "Cannot run /no/python"),
    ],
    ids=str,
)
def test_what_the_engine_cannot_run_is_refused(one_step, changes, expected):
    with pytest.raises(ConfigError, match=expected):
        checked_job({**one_step, **ELSEWHERE, "device": "cpu", RANKS: 1, "rollout": "vllm", **changes})


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "expected"), [("sglang", "SGLang has no idefics3"), ("vllm", "max_pixels to 4096")])
def test_smolvlm_in_small_tiles_is_for_the_native_engine(refused, checkpoint, engine, expected):
    assert expected in refused(
        {"rollout": engine, f"{MODEL}.path": checkpoint("tiny_smolvlm"), "data.max_pixels": 1024}
    )


def test_an_npu_needs_the_ascend_build():
    with pytest.raises(ConfigError, match=r"container image as docs/npu\.md says"):
        EXTERNAL_ENGINES["vllm"].check_installed(None, "npu")


def test_keys_that_the_engine_does_not_read_are_named(one_step, caplog):
    checked_job(
        {**one_step, TP: 4, f"{ROLLOUT}.engine_kwargs.vllm.block_size": 32, f"{ROLLOUT}.use_torch_compile": True}
    )
    assert "have no effect: engine_kwargs.vllm, use_torch_compile, tensor_model_parallel_size." in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "parts", "changes", "merges"),
    [
        ("vllm", "language", {}, False),
        ("vllm", "language", {f"{MODEL}.lora.merge": True}, True),
        ("vllm", "all", {}, True),
        ("vllm", "language", {"device": "npu"}, True),
        ("sglang", "language", {}, True),
        ("sglang", "decoder", {}, False),
    ],
    ids=str,
)
def test_lora_is_merged_where_the_engine_cannot_apply_it(
    one_step, checkpoint, tmp_path, engine, parts, changes, merges
):
    changes = {**changes, f"{MODEL}.lora_adapter_path": write_adapter(tmp_path, checkpoint(), parts)}
    plan = engine_setup(checked_job({**one_step, **ELSEWHERE, "rollout": engine, **changes}))
    assert bool(plan.merged_scales) == merges
    assert {".lora_" in name for name in plan.changing} == {not merges}
    assert ("model.language_model.layers.0.self_attn.k_proj.weight" in plan.changing) == merges
    assert "model.language_model.embed_tokens.weight" in plan.shapes.keys() - plan.changing


@pytest.mark.parametrize("engine", ["vllm", "native"])
def test_the_engine_gets_what_the_other_roles_leave_of_the_device_that_the_ranks_find(one_step, caplog, engine):
    settings = {**one_step, **ELSEWHERE, "device": "gpu", RANKS: 1, "rollout": engine}
    job = checked_job({**settings, f"{ROLLOUT}.gpu_memory_utilization": 0.8})
    kept = 12 * sum(map(math.prod, job.models["actor"].shapes.values()))  # A master weight and two moments, in fp32.

    def share(device_bytes):
        return engine_setup(job, device_bytes).arguments[0].gpu_memory_utilization

    assert share(100 * kept) == 0.8 and "lowered" not in caplog.text
    assert share(round(kept / 0.305)) == 0.62
    assert f"lowered from {ROLLOUT}.gpu_memory_utilization=0.8 to 0.62" in caplog.text
    assert job.config.actor_rollout_ref.rollout.gpu_memory_utilization == 0.8
    with pytest.raises(ConfigError, match="as the ranks found"):
        share(kept)


def test_the_engines_own_argument_for_its_share_is_a_limit_too(one_step):
    settings = {**one_step, **ELSEWHERE, "device": "gpu", RANKS: 1}
    job = checked_job({**settings, f"+{ROLLOUT}.engine_kwargs.vllm.gpu_memory_utilization": 0.99})
    rollout = engine_setup(job, 2**30).arguments[0]
    assert (rollout.gpu_memory_utilization, rollout.engine_kwargs.vllm) == (0.91, {})


def test_engine_kwargs_win_over_defaults_and_not_over_what_must_hold():
    def options(**typed):
        return with_user_options("vllm", {"dtype": "half"}, {"a": 1, "b": {"x": 1}}, typed, ["dtype", "a", "b", "c"])

    assert options(a=2, b={"y": 2}, c=3, dtype="half") == {"dtype": "half", "a": 2, "b": {"x": 1, "y": 2}, "c": 3}
    with pytest.raises(ConfigError, match="dtype must stay half"):
        options(dtype="float")


@pytest.mark.slow
def test_the_sampling_seed_and_the_length_limit_reach_the_engine(train):
    def responses(changes):
        return [line["response_ids"] for line in train({"data.shuffle": False, **changes}).rollouts()]

    assert responses({f"{ROLLOUT}.seed": 2}) == responses({"trainer.seed": 2}) != responses({})
    changes = {f"{ROLLOUT}.max_model_len": 80, f"{ROLLOUT}.ignore_eos": True, "data.max_response_length": 40}
    lines = train(changes).rollouts()
    assert [len(line["response_ids"]) for line in lines] == [min(40, 80 - len(line["prompt_ids"])) for line in lines]
    assert len({len(line["response_ids"]) for line in lines}) > 2
