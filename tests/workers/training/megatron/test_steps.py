"""Whole steps with the real Megatron-Core."""

import gzip
import json
import shutil

import pytest
import torch
import transformers

from tests.support.comparison import (
    assert_near_by_part,
    assert_run_equals_oracle,
    assert_same_run,
    flat,
)
from tests.support.formulas import Settings
from tests.support.megatron_runs import MEGATRON, OPTIMIZER, TRANSFORMER, layout, needs_megatron, with_gradients
from tests.support.oracle import Oracle
from tests.support.runs import ACTOR, MODEL, RANKS, ROLLOUT, load_weights
from tests.support.samples import ALL_EXPERTS, RECORDS, write_records

pytestmark = needs_megatron
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive

DENSE, MOE, OLDER = "tiny_qwen3vl", "tiny_qwen3vl_moe", "tiny_qwen25vl"
STEPS, MICRO = "trainer.total_training_steps", f"{ACTOR}.ppo_micro_batch_size_per_gpu"
TWO_STEPS = {STEPS: 2, "trainer.save_freq": 1, f"{ACTOR}.use_kl_loss": True, f"{ACTOR}.kl_loss_coef": 0.3}
OFFLOAD = {f"{MEGATRON}.{name}_offload": True for name in ("param", "grad", "optimizer")}
OFFLOAD |= {"actor_rollout_ref.ref.megatron.param_offload": True}
ON_HOST = {f"{OPTIMIZER}.{name}": True for name in ("optimizer_cpu_offload", "use_precision_aware_optimizer")}
ON_HOST |= {f"{OPTIMIZER}.overlap_cpu_optimizer_d2h_h2d": True, f"{OPTIMIZER}.optimizer_offload_fraction": 1}
SMALL_BUCKETS = {f"{MEGATRON}.override_ddp_config.bucket_size": 2000}  # Otherwise one would hold a tiny model.
# As a job of 235B parameters sets them.
LARGE = {
    f"{TRANSFORMER}.{name}": value
    for name, value in {
        "account_for_embedding_in_pipeline_split": True,
        "account_for_loss_in_pipeline_split": True,
        "gradient_accumulation_fusion": True,
        "moe_enable_deepep": True,
        "moe_permute_fusion": True,
        "moe_router_dtype": "fp32",
        "moe_token_dispatcher_type": "flex",
        "recompute_granularity": "full",
        "recompute_method": "uniform",
        "recompute_num_layers": 1,
    }.items()
}
COMPILED = {
    "ray_kwargs.ray_init.runtime_env.worker_process_setup_hook": "tests.support.gpu_stand_ins.use_compiled_functions"
}
LAYOUTS = {  # Three layers make two stages of unequal length, and the dense Qwen3-VL has a tied head.
    "tp2": (exhaustive, DENSE, layout(2, tp=2)),
    "dp2": (slow, DENSE, layout(2) | SMALL_BUCKETS | {MICRO: 2, f"{MODEL}.gradient_checkpointing_layers": 1}),
    "dp2_no_overlap": (exhaustive, DENSE, layout(2) | {f"{MEGATRON}.override_ddp_config.overlap_grad_reduce": False}),
    "pp2": (slow, DENSE, layout(2, pp=2) | {MICRO: 2}),
    "cp2": (slow, OLDER, layout(2, cp=2)),
    "tp2_compiled": (slow, DENSE, layout(2, tp=2) | COMPILED),
    "ep2_compiled": (exhaustive, MOE, layout(2, ep=2) | COMPILED),
    "ep2": (exhaustive, MOE, layout(2, ep=2) | {MICRO: 2}),
    "tp2_pp2_ep4": (slow, MOE, layout(8, tp=2, pp=2, ep=4) | LARGE | OFFLOAD | ON_HOST | {MICRO: 3}),
    "tp2_pp2_cp2_ep4": (exhaustive, MOE, layout(8, tp=2, pp=2, cp=2, ep=4) | {MICRO: 3}),
    "one_rank": (exhaustive, OLDER, layout(1) | OFFLOAD),
    "dp3": (exhaustive, DENSE, layout(3)),
    "pp2_dp2_tied": (exhaustive, DENSE, layout(4, pp=2) | SMALL_BUCKETS | {MICRO: 1}),
    "pp3": (exhaustive, OLDER, layout(3, pp=3) | {MICRO: 2}),
    "tp4_two_key_heads": (exhaustive, OLDER, layout(4, tp=4)),
    "tp2_cp2": (exhaustive, DENSE, layout(4, tp=2, cp=2) | {f"{MODEL}.logits_chunk_size": 5}),
    "tp2_whole_experts": (exhaustive, MOE, layout(2, tp=2)),
    "tp2_etp2_ep2": (exhaustive, MOE, layout(4, tp=2, etp=2, ep=2)),
    "etp2_alone": (exhaustive, MOE, layout(2, etp=2)),
    "etp2_without_experts": (exhaustive, DENSE, layout(2, tp=2, etp=2)),
    "no_recomputation": (exhaustive, MOE, layout(2, tp=2, ep=2) | {f"{MODEL}.enable_gradient_checkpointing": False}),
    "two_layers_at_once": (exhaustive, DENSE, layout(1) | {f"{TRANSFORMER}.recompute_num_layers": 2}),
    "one_layer_only": (exhaustive, DENSE, layout(1) | {f"{TRANSFORMER}.recompute_method": "block"}),
    "own_engine_pool": (
        exhaustive,
        DENSE,
        layout(2, pp=2) | {"actor_rollout_ref.hybrid_engine": False, f"{ROLLOUT}.n_gpus_per_node": 1},
    ),
    "fsdp_reference": (exhaustive, DENSE, layout(2, tp=2) | {"actor_rollout_ref.ref.strategy": "fsdp2"}),
}


def cases(names, mark=None):
    return [pytest.param(*LAYOUTS[name][1:], marks=mark or LAYOUTS[name][0], id=name) for name in names]


@pytest.mark.parametrize(("family", "changes"), cases(LAYOUTS))
def test_two_steps_equal_the_oracle(train, checkpoint, family, changes):
    run = train({f"{MODEL}.path": checkpoint(family), **TWO_STEPS, **changes})
    assert_run_equals_oracle(with_gradients(run), Oracle(checkpoint(family), RECORDS, Settings(kl_coef=0.3)))


@pytest.mark.parametrize(
    ("family", "changes"), cases(["pp2"]) + cases(["tp2", "cp2", "ep2", "tp2_pp2_ep4", "tp2_etp2_ep2"], exhaustive)
)
def test_there_and_back_is_exact(train, checkpoint, family, changes):
    exported = train({f"{MODEL}.path": checkpoint(family), **changes, f"{ACTOR}.optim.lr": 0}).weights()
    original = load_weights(checkpoint(family))
    assert [name for name, weight in original.items() if not torch.equal(exported[name], weight)] == []


@pytest.mark.parametrize(
    "freeze",
    [pytest.param("vision,language", marks=slow)]
    + [pytest.param(parts, marks=exhaustive) for parts in ("vision", "vision,aligner", "language", "aligner")],
)
def test_frozen_parts(train, checkpoint, freeze):
    """With one response a pass, some ranks have no image, and with a frozen decoder a stage has nothing to train."""
    changes = {**layout(4, tp=2, pp=2), f"{MODEL}.freeze": f"[{freeze}]", MICRO: 1, "trainer.save_freq": 1}
    oracle = Oracle(checkpoint(), RECORDS, Settings(freeze=tuple(freeze.split(","))))
    assert_run_equals_oracle(with_gradients(train(changes)), oracle)


@pytest.mark.parametrize(
    ("family", "changes"), cases(["tp2"], slow) + cases(["one_rank", "cp2", "pp2", "ep2"], exhaustive)
)
def test_the_padding_token_gets_no_gradient_from_its_lookup(train, checkpoint, tmp_path, family, changes):
    model, settings = shutil.copytree(checkpoint(family), tmp_path / "model"), {**changes, "trainer.save_freq": 1}
    padding = transformers.AutoTokenizer.from_pretrained(model).convert_tokens_to_ids("x")
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["pad_token_id"] = padding
    (model / "config.json").write_text(json.dumps(config))
    run = train({f"{MODEL}.path": model, **settings})
    assert any(padding in line["prompt_ids"] + line["response_ids"][:-1] for line in run.rollouts())
    assert_run_equals_oracle(with_gradients(run), Oracle(model, RECORDS))


@slow
def test_ppo(train, checkpoint):
    run = train({**layout(4, tp=2, pp=2), "algorithm": "ppo", **TWO_STEPS, "critic.megatron.param_offload": True})
    assert_run_equals_oracle(with_gradients(run), Oracle(checkpoint(), RECORDS, Settings(kl_coef=0.3, estimator="gae")))


@exhaustive
@pytest.mark.parametrize("source", ["x", "tied"])
def test_skipped_groups_leave_ranks_with_nothing(train, checkpoint, tmp_path, source):
    records = [{**RECORDS[0], "data_source": "tied"}, {**RECORDS[2], "data_source": source}]
    changes = {"data.train_files": write_records(tmp_path / "rows.parquet", records), "data.train_batch_size": 2}
    changes |= {f"{MODEL}.path": checkpoint(MOE), "reward.custom_reward_function.name": "score_unless_tied"}
    run = train({**changes, **layout(8, pp=2, ep=2), **SMALL_BUCKETS, "trainer.save_freq": 1, STEPS: 2})
    assert_run_equals_oracle(with_gradients(run), Oracle(checkpoint(MOE), records))


@pytest.mark.parametrize(
    ("dtype", "changes"),
    [
        pytest.param("bf16", OFFLOAD, marks=slow, id="bf16"),
        pytest.param("bf16", ON_HOST, marks=exhaustive, id="bf16_on_host"),
        pytest.param("bf16", ON_HOST | {f"{OPTIMIZER}.optimizer_offload_fraction": 0.3}, marks=exhaustive, id="partly"),
        pytest.param("fp16", {}, marks=exhaustive, id="fp16"),
    ],
)
def test_half_precision_keeps_fp32_masters_and_resumes(train, checkpoint, dtype, changes):
    changes = {**changes, **layout(4, tp=2, ep=2), f"{MEGATRON}.dtype": dtype, f"{MODEL}.path": checkpoint(ALL_EXPERTS)}
    changes |= {"trainer.save_freq": 1, f"{ACTOR}.optim.lr": 1e-6}
    run = with_gradients(train(changes))
    (update,) = Oracle(checkpoint(ALL_EXPERTS), RECORDS).step(run.rollouts())
    assert_near_by_part(run.gradients[0], update.gradients)
    assert run.metrics[0]["actor/grad_norm"] == pytest.approx(update.grad_norm, rel=0.1)
    original = load_weights(checkpoint(ALL_EXPERTS))
    assert 5e-7 < (flat(run.weights(), original) - flat(original, original)).abs().max() < 2e-6
    assert_same_run(train({**changes, STEPS: 2}, into=run), train({**changes, STEPS: 2}))


@pytest.mark.parametrize(
    ("family", "changes"), cases(["pp2"]) + cases(["tp2", "ep2", "tp2_pp2_ep4", "dp3"], exhaustive)
)
def test_a_resumed_run_is_the_unbroken_one(train, checkpoint, family, changes):
    changes = {**changes, f"{MODEL}.path": checkpoint(family), "trainer.save_freq": 1, "algorithm": "ppo"}
    assert_same_run(train({**changes, STEPS: 3}, into=train(changes)), train({**changes, STEPS: 3}))


@pytest.mark.parametrize(
    ("family", "before", "after"),
    [
        pytest.param(DENSE, layout(2, tp=2), layout(2, pp=2), marks=slow, id="tp2_to_pp2"),
        pytest.param(MOE, layout(2, ep=2), layout(2, pp=2), marks=exhaustive, id="ep2_to_pp2"),
        pytest.param(MOE, layout(3), {RANKS: 2}, marks=exhaustive, id="to_fsdp"),
        pytest.param(MOE, {RANKS: 2}, layout(4, tp=2, etp=2), marks=exhaustive, id="from_fsdp_to_etp2"),
        pytest.param(MOE, {RANKS: 2}, layout(2, pp=2), marks=slow, id="from_fsdp"),
    ],
)
def test_resuming_in_another_layout(train, checkpoint, family, before, after):
    common = {f"{MODEL}.path": checkpoint(family), "trainer.save_freq": 1}
    resumed = train({**common, **after, STEPS: 2}, into=train({**common, **before}))
    resumed.update_log_probs = []  # Only those of the second step were seen.
    assert_run_equals_oracle(with_gradients(resumed), Oracle(checkpoint(family), RECORDS))


@exhaustive
def test_a_gradient_that_is_not_finite_changes_nothing(train, checkpoint, tmp_path):
    (tmp_path / "loss.py").write_text("def root(inputs, config):\n  return (inputs.log_probs * 0).sqrt()")
    run = train({**layout(2, pp=2), f"{ACTOR}.policy_loss.loss_mode": f"{tmp_path}/loss.py:root"})
    assert run.metrics[0]["actor/skipped_updates"] == 1
    original = load_weights(checkpoint())
    assert torch.equal(flat(run.weights(), original), flat(original, original))


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        pytest.param(f"{TRANSFORMER}.recompute_metod", "block", "Did you mean recompute_method?", marks=slow),
        pytest.param(f"{TRANSFORMER}.hidden_dropout", 0.1, "would change the update", marks=exhaustive),
        pytest.param(f"{TRANSFORMER}.moe_router_pre_softmax", True, "must stay False", marks=exhaustive),
        pytest.param(f"{OPTIMIZER}.loss_scale", 8, "must stay None", marks=exhaustive),
        pytest.param(f"{TRANSFORMER}.recompute_method", "all", "Make it uniform or block", marks=exhaustive),
        pytest.param(f"{MEGATRON}.override_ddp_config.overlap_param_gather", True, "must stay False", marks=exhaustive),
        pytest.param(f"{OPTIMIZER}.use_precision_aware_optimizer", True, "only with optimizer_cpu", marks=exhaustive),
    ],
)
def test_an_override_that_cannot_work_is_refused(refused, key, value, expected):
    assert expected in refused({**layout(1), key: value})


@pytest.mark.parametrize(
    ("engine", "family", "changes"),
    [
        pytest.param(engine, *LAYOUTS[name][1:], marks=[exhaustive, pytest.mark.backend(engine)], id=f"{engine}-{name}")
        for engine, name in (("vllm", "ep2"), ("sglang", "pp2"))
    ],
)
def test_three_steps_with_a_real_engine(train, checkpoint, engine, family, changes):
    changes = {**changes, **OFFLOAD, "rollout": engine, f"{ROLLOUT}.tensor_model_parallel_size": 2}
    run = train({**changes, f"{MODEL}.path": checkpoint(family), STEPS: 3, "trainer.save_freq": 1})
    assert [record["rollout_corr/k3_kl"] < 1e-6 for record in run.metrics] == [True] * 3
    assert_run_equals_oracle(with_gradients(run), Oracle(checkpoint(family), RECORDS))


@slow
def test_experts_are_grouped_without_transformer_engine(train, checkpoint):
    changes = {f"{MODEL}.path": checkpoint(MOE), "global_profiler.steps": "[1]", "data.max_response_length": 2}
    trace = gzip.decompress((train(layout(1) | changes).folder / "profile/1/actor_rank0.json.gz").read_bytes())
    names = [event["name"] for event in json.loads(trace)["traceEvents"]]
    assert names.count("GroupedMmBackward0") == 2 * 3  # Two products in each layer.
