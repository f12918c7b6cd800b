"""What the plan refuses or warns of in a layout, and that what it proposes works."""

import pytest

from tests.support.megatron_runs import MEGATRON, TRANSFORMER
from tests.support.plans import NO_DATA
from tests.support.runs import ACTOR, FSDP, MODEL, RANKS, ROLLOUT, SEQUENCE, as_arguments
from trainer.main_ppo import main

ENGINE = f"{ROLLOUT}.tensor_model_parallel_size"
TP, EP, ETP = (f"{MEGATRON}.{name}_parallel_size" for name in ("tensor_model", "expert_model", "expert_tensor"))
ON_GPU = {**NO_DATA, "device": "gpu"}
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("settings", "expected", "nearest"),
    [
        pytest.param(
            {"model": "qwen3vl_235b", f"{MEGATRON}.context_parallel_size": 1, ETP: 4},
            "is 4 x 8 x 8 = 256, which does not divide the actor's ranks, 64",
            {ETP: "1"},
            marks=slow,
        ),
        pytest.param(
            {"model": "qwen25vl_3b", ENGINE: 8}, "does not divide the vision MLP width, 3420", None, marks=slow
        ),
        pytest.param(
            {"model": "qwen3vl_32b", "rollout": "sglang", "trainer.nnodes": 4, ENGINE: 32},
            "does not divide the vision heads, 16",
            None,
            marks=exhaustive,
        ),
        pytest.param({"model": "qwen25vl_7b", SEQUENCE: 8, ENGINE: 8}, "attention heads, 28", None, marks=slow),
        pytest.param({"model": "qwen25vl_72b", "trainer.nnodes": 1}, "alone take 136.7 GiB", None, marks=slow),
        pytest.param({"model": "qwen3vl_30b", "trainer.device_memory_gb": 40}, "has 40.0 GiB", None, marks=exhaustive),
        pytest.param(
            {"model": "qwen3vl_30b", RANKS: 6}, "does not divide the engine's ranks, 6", None, marks=exhaustive
        ),
        pytest.param({"model": "qwen3vl_235b", "rollout": "native"}, "In the generation", None, marks=exhaustive),
        pytest.param({"model": "qwen3vl_30b", "algorithm": "ppo"}, "alone take", None, marks=exhaustive),
        pytest.param({"model": "qwen3vl_235b", "algorithm": "ppo"}, "alone take", None, marks=exhaustive),
        pytest.param({"model": "qwen3vl_235b", "trainer.nnodes": 3}, "ranks, 24", None, marks=exhaustive),
        pytest.param({"model": "qwen3vl_235b", "trainer.nnodes": 1}, "ranks, 8", None, marks=exhaustive),
        pytest.param({"model": "qwen3vl_8b", "trainer.executor": "inline"}, "has one rank", None, marks=exhaustive),
        pytest.param(
            {"model": "qwen3vl_235b", f"{TRANSFORMER}.num_layers_in_first_pipeline_stage": 2},
            "the 3 that DeepStack",
            None,
            marks=exhaustive,
        ),
        pytest.param(
            {"model": "qwen3vl_8b", "strategy": "megatron", "algorithm": "ppo", TP: 3, EP: 2},
            "has no experts",
            None,
            marks=exhaustive,
        ),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "",
)
def test_every_layout_that_a_refusal_proposes_passes(plan, settings, expected, nearest):
    refused = plan({**ON_GPU, **settings})
    assert refused.status == 2 and expected in refused.err
    assert refused.fixes
    if nearest:
        assert refused.fixes[0] == nearest
    for fix in refused.fixes:
        fixed = plan({**ON_GPU, **settings, **fix})
        assert fixed.status == 0, fix
        size = float(settings.get("trainer.device_memory_gb", 80))
        assert max(fixed.memory(phase)["total"] for phase in ("generation", "actor's update")) <= size, fix


@slow
def test_verls_30b_layout_runs_as_it_is_with_a_lower_share(plan):
    settings = {**ON_GPU, "model": "qwen3vl_30b", f"{ACTOR}.use_kl_loss": True}
    result = plan(settings)
    assert result.status == 0 and not result.section("Warnings")
    assert "gpu_memory_utilization=0.6 to 0.38, since the other roles hold 43.4 of a device" in result.section("Notes")
    share = 31.07e9 / 8 / 2**30
    update, scoring, generation = map(result.memory, ("actor's update", "reference pass", "generation"))
    assert [update[name] for name in ("weights", "gradients", "optimizer")] == pytest.approx(
        [4 * share, 4 * share, 8 * share], abs=0.1
    )
    assert (scoring["weights"], scoring["gradients"]) == pytest.approx((6 * share, 0), abs=0.1)
    assert (generation["engine"], generation["cache"]) == pytest.approx((4 * share, 30.4 - 4 * share), abs=0.1)
    assert not plan({**settings, f"{FSDP}.optimizer_offload": True}).section("Notes")
    assert "=0.6 to 0.28," in plan({**settings, "rollout": "sglang"}).section("Notes")  # Its activations come on top.


@slow
def test_an_engine_without_room_is_refused_and_the_advice_takes_no_more_hardware(plan):
    settings = {**ON_GPU, "model": "qwen3vl_30b", ENGINE: 2, "trainer.device_memory_gb": 78}
    refused = plan(settings)
    assert refused.status == 2 and "its 28.9 GiB of weights and a useful cache, but the other roles hold" in refused.err
    assert len(refused.fixes) == 3 and not any("trainer.n" in key for fix in refused.fixes for key in fix)
    assert plan({**settings, **refused.fixes[0]}).status == 0


@slow
def test_an_engine_that_stays_awake_leaves_room_for_the_update_and_for_rewards(plan):
    settings = {**ON_GPU, "model": "qwen3vl_8b", f"{ROLLOUT}.free_cache_engine": False}
    alone, shared = plan(settings), plan({**settings, "reward.shared_gpu_memory_gb": 8})
    assert 0.89 * 80 < alone.memory("actor's update")["total"] == alone.fullest <= 0.9 * 80
    assert shared.memory("generation")["cache"] == pytest.approx(alone.memory("generation")["cache"] - 8, abs=0.02)


@slow
def test_lora_and_offload_leave_the_device_to_the_engine(plan):
    settings = {**ON_GPU, "model": "qwen25vl_72b", "trainer.nnodes": 1, f"{MODEL}.lora_rank": 8}
    settings |= {f"{MODEL}.freeze": "[vision,aligner]", f"{FSDP}.param_offload": True}
    result = plan({**settings, f"{ROLLOUT}.gpu_memory_utilization": 0.2})
    assert result.status == 2 and "17.1 GiB of weights and a useful cache" in result.err
    assert {f"{ROLLOUT}.gpu_memory_utilization": "0.3"} in result.fixes
    assert result.memory("generation")["weights"] == 0 < result.memory("actor's update")["optimizer"] < 0.2
    assert "105.27M train" in result.out


@slow
def test_long_responses_are_split_and_recomputation_is_counted(plan):
    long = plan({**ON_GPU, "model": "qwen3vl_8b", "data.max_response_length": 196608})
    assert long.status == 0 and "may not fit" in long.out and SEQUENCE in long.fixes[0]

    def activations(**overrides):
        typed = {f"{TRANSFORMER}.recompute_{name}": value for name, value in overrides.items()}
        return plan({**ON_GPU, "strategy": "megatron", **typed}).memory("actor's update")["activations"]

    assert activations() < activations(method="block", num_layers=14) < activations(granularity=None)


@slow
def test_one_device_can_validate_what_it_could_not_train(plan):
    settings = {**ON_GPU, "model": "qwen3vl_8b", RANKS: None, ENGINE: 1, "trainer.executor": "inline"}
    assert "alone take" in plan(settings).err
    assert plan({**settings, "trainer.val_only": True, "data.val_files": "/elsewhere/val.parquet"}).status == 0


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (f"{TRANSFORMER}.num_layers_in_first_pipeline_stage", "abc"),
        pytest.param(f"{TRANSFORMER}.num_layers_in_last_pipeline_stage", -1, marks=slow),
        pytest.param(f"{TRANSFORMER}.recompute_num_layers", 0, marks=slow),
    ],
)
def test_no_layout_is_proposed_for_a_strategy_that_cannot_run(plan, key, value):
    result = plan({**ON_GPU, "strategy": "megatron", f"{MEGATRON}.pipeline_model_parallel_size": 3, key: value})
    assert result.status == 2 and not result.fixes
    assert f"{key.rpartition('.')[2]}={value} is not allowed" in result.err


def test_main_ppo_refuses_with_all_problems_at_once(plan, capsys):
    settings = {
        **ON_GPU,
        "model": "qwen3vl_2b",
        RANKS: 6,
        ENGINE: 4,
        f"{FSDP}.fsdp_size": 4,
        "data.train_batch_size": 300,
    }
    problems = ("ppo_mini_batch_size=150", "actor's ranks, 6", "engine's ranks, 6")
    unreachable = ("There is no file /elsewhere/geo3k.parquet", "the Hugging Face hub did not supply it")
    planned = plan(settings)
    assert planned.status == main(as_arguments(settings)) == 2
    strict = capsys.readouterr().err
    assert all(text in planned.err and text in strict for text in problems)
    assert all(text in planned.out and text not in planned.err and text in strict for text in unreachable)
    assert plan({**settings, **planned.fixes[0], f"{ACTOR}.ppo_mini_batch_size": 150}).status == 0
