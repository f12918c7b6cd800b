"""Whole steps on several real ranks."""

import itertools

import pytest

from tests.support.comparison import assert_near_by_part, assert_run_equals_oracle
from tests.support.formulas import Settings
from tests.support.oracle import Oracle
from tests.support.runs import ACTOR, FSDP, MODEL, RANKS, ROLLOUT, SEQUENCE
from tests.support.samples import FAMILIES, RECORDS, noise, record, write_records

exhaustive = pytest.mark.exhaustive
MICRO = f"{ACTOR}.ppo_micro_batch_size_per_gpu"
REF = "actor_rollout_ref.ref"
TWO_STEPS = {"trainer.total_training_steps": 2, f"{ACTOR}.use_kl_loss": True, f"{ACTOR}.kl_loss_coef": 0.3}
OFFLOAD = {f"{FSDP}.param_offload": True, f"{FSDP}.optimizer_offload": True, f"{REF}.fsdp_config.param_offload": True}
NO_SYNC = {f"{FSDP}.use_no_sync_for_gradient_accumulation": True, f"{FSDP}.reshard_after_forward": False}
LAYOUTS = {
    "2": {RANKS: 2},
    "4": {RANKS: 4, MICRO: 2},
    "2x2_hybrid": {RANKS: 4, f"{FSDP}.fsdp_size": 2, f"{FSDP}.forward_prefetch": True, MICRO: 2},
    "ulysses2_data2": {RANKS: 4, SEQUENCE: 2, f"{ACTOR}.ppo_max_token_len_per_gpu": 40},
    "ulysses4_kv2": {RANKS: 4, SEQUENCE: 4, f"{REF}.fsdp_config.ulysses_sequence_parallel_size": 2},
    "offload": {RANKS: 2, **OFFLOAD, f"{FSDP}.forward_prefetch": True},
    "offload_policy": {RANKS: 2, f"{FSDP}.offload_policy": True, f"{REF}.fsdp_config.offload_policy": True},
}
OTHER_LAYOUTS = {
    "3_uneven": {RANKS: 3},
    "replicas": {RANKS: 2, f"{FSDP}.fsdp_size": 1},
    "no_reshard": {RANKS: 2, f"{FSDP}.reshard_after_forward": False, f"{MODEL}.enable_gradient_checkpointing": False},
    "no_sync": {RANKS: 2, MICRO: 2, **NO_SYNC, f"{MODEL}.gradient_checkpointing_layers": 1},
    "no_sync_hybrid": {RANKS: 4, f"{FSDP}.fsdp_size": 2, MICRO: 1, **NO_SYNC, f"{FSDP}.reshard_after_forward": True},
    "no_sync_offload": {RANKS: 2, SEQUENCE: 2, MICRO: 3, **NO_SYNC, f"{FSDP}.offload_policy": True},
    "one_rank_offload": OFFLOAD,
    "one_rank_offload_policy": {f"{FSDP}.offload_policy": True},
    "ulysses2": {RANKS: 2, SEQUENCE: 2},
    "ulysses2_hybrid": {RANKS: 4, SEQUENCE: 2, f"{FSDP}.fsdp_size": 2},
    "unshared_prefix": {RANKS: 2, SEQUENCE: 2, f"{MODEL}.share_prefix": False},
}
# CI has each mechanism once, and each family with Ulysses. A rank costs seconds to start, so two are preferred.
# The MoE with Ulysses is in test_routing_replay.py.
IN_CI = [
    ("tiny_qwen3vl", "ulysses4_kv2"),
    ("tiny_qwen25vl", "ulysses2_hybrid"),
    ("tiny_smolvlm", "unshared_prefix"),
    ("tiny_qwen3vl_moe", "offload"),
    ("tiny_qwen3vl", "offload_policy"),
    ("tiny_qwen3vl", "3_uneven"),
    ("tiny_qwen3vl", "no_sync"),
    ("tiny_qwen3vl", "one_rank_offload"),
    ("tiny_qwen3vl", "one_rank_offload_policy"),
]
ALL_CASES = [
    *itertools.product(FAMILIES[:2], LAYOUTS),
    *itertools.product(FAMILIES[2:], ["ulysses2_data2", "2x2_hybrid"]),
    *itertools.product(FAMILIES[:1], OTHER_LAYOUTS),
]
CASES = IN_CI + [pytest.param(*case, marks=exhaustive) for case in ALL_CASES if case not in IN_CI]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "layout"), CASES)
def test_any_layout(train, checkpoint, family, layout):
    run = train({f"{MODEL}.path": checkpoint(family), **TWO_STEPS, **(LAYOUTS | OTHER_LAYOUTS)[layout]})
    assert_run_equals_oracle(run, Oracle(checkpoint(family), RECORDS, Settings(kl_coef=0.3)))


@pytest.mark.slow
@pytest.mark.parametrize("family", [FAMILIES[0], pytest.param(FAMILIES[1], marks=exhaustive)])
@pytest.mark.parametrize(
    "freeze",
    [
        "aligner",
        "language",
        "vision,aligner",
        *(pytest.param(parts, marks=exhaustive) for parts in ("vision", "vision,language", "aligner,language")),
    ],
)
def test_each_freeze_choice(train, checkpoint, family, freeze):
    """With one response a pass, some passes have an image on one rank only, and some on neither."""
    layout = {RANKS: 2, MICRO: 1} if family == FAMILIES[0] else {RANKS: 2, SEQUENCE: 2, MICRO: 3}
    changes = {f"{MODEL}.path": checkpoint(family), f"{MODEL}.freeze": f"[{freeze}]", f"{ACTOR}.use_kl_loss": True}
    settings = Settings(freeze=tuple(freeze.split(",")), kl_coef=0.001)
    assert_run_equals_oracle(train({**changes, **layout}), Oracle(checkpoint(family), RECORDS, settings))


@pytest.mark.parametrize(
    ("images", "freeze"),
    [(1, ()), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(0, ()), (1, ("vision",)), (0, ("vision",))])],
)
def test_ranks_without_images_stall_nothing(train, checkpoint, tmp_path, images, freeze):
    """A rank that skipped the sharded tower would leave the others waiting in its all-gather."""
    records = [RECORDS[0] if images else record("Name a colour."), RECORDS[1]]
    changes = {"data.train_files": write_records(tmp_path / "rows.parquet", records), "data.train_batch_size": 2}
    run = train({**changes, RANKS: 2, f"{MODEL}.freeze": f"[{','.join(freeze)}]"})
    assert_run_equals_oracle(run, Oracle(checkpoint(), records, Settings(freeze=freeze)))


def with_images_in(*micro_batches):
    """Rows that give each of two ranks a micro-batch for each flag, with an image in it or without."""
    return [RECORDS[0] if has_image else RECORDS[1] for has_image in micro_batches for _ in range(2)]


@pytest.mark.parametrize(
    ("changes", "records"),
    [
        pytest.param({f"{FSDP}.fsdp_size": 1}, with_images_in(True, False), marks=pytest.mark.slow, id="hybrid"),
        pytest.param(NO_SYNC, with_images_in(False, True), marks=pytest.mark.slow, id="no_sync"),
        pytest.param(NO_SYNC, with_images_in(False, False), marks=pytest.mark.slow, id="no_sync_text"),
        pytest.param(NO_SYNC, with_images_in(True, False), marks=exhaustive, id="no_sync_image_first"),
    ],
)
def test_a_sum_that_is_put_off_is_completed_when_some_micro_batches_have_no_image(
    train, checkpoint, tmp_path, changes, records
):
    """In bf16, since only then does FSDP keep the sum apart from the gradient that autograd gives."""
    changes = {**changes, "data.train_files": write_records(tmp_path / "rows.parquet", records), "data.shuffle": False}
    run = train({**changes, RANKS: 2, MICRO: 3, f"{FSDP}.mixed_precision.param_dtype": "bf16"})
    (update,) = Oracle(checkpoint(), records).step(run.rollouts())
    used = {name: gradient for name, gradient in update.gradients.items() if gradient.any()}
    assert_near_by_part({name: run.gradients[0][name] for name in used}, used)


@pytest.mark.slow
def test_an_image_across_the_split_of_a_row_of_odd_length(train, checkpoint, tmp_path):
    """Without stop tokens the row is the prompt and 3 x 4 tokens."""
    records = [record("See <image>", [noise(250, 200)])]
    changes = {"data.train_files": write_records(tmp_path / "rows.parquet", records), "data.train_batch_size": 1}
    changes |= {"data.max_response_length": 5, f"{ROLLOUT}.ignore_eos": True, f"{MODEL}.logits_chunk_size": 4}
    run = train({**changes, RANKS: 2, SEQUENCE: 2})
    oracle, prompt = Oracle(checkpoint(), records), run.rollouts()[0]["prompt_ids"]
    split = (len(prompt) + 12 + 1) // 2
    assert (len(prompt) + 12) % 2 == 1
    assert prompt[split - 1] == prompt[split] == oracle.model.config.image_token_id
    assert_run_equals_oracle(run, oracle)


@pytest.mark.slow
@pytest.mark.parametrize(("prompts", "n"), [pytest.param(2, 4, marks=exhaustive), (1, 2)])
def test_fewer_groups_than_ranks_and_then_fewer_responses(train, checkpoint, prompts, n):
    run = train({RANKS: 4, "data.train_batch_size": prompts, f"{ROLLOUT}.n": n, "data.shuffle": False})
    lines = run.rollouts()
    prompt_copies = sum(len(line["prompt_ids"]) for line in lines[:: n // 2])
    assert run.metrics[0]["perf/computed_tokens"] == prompt_copies + sum(
        len(line["response_ids"]) - 1 for line in lines
    )
    assert_run_equals_oracle(run, Oracle(checkpoint(), RECORDS))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {RANKS: 2, "critic.fsdp.ulysses_sequence_parallel_size": 2, "critic.fsdp.param_offload": True},
        {RANKS: 2, "actor_rollout_ref.hybrid_engine": False, "rollout.n_gpus_per_node": 1, f"{MODEL}.freeze": "[]"},
        {RANKS: 1, f"{REF}.nnodes": 1, "critic.nnodes": 1, "critic.n_gpus_per_node": 2},
    ],
    ids=["colocated", "own_engine", "own_ref_and_critic"],
)
def test_ppo_in_each_placement(train, checkpoint, layout):
    small_buckets = {f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes": 0.3}
    run = train({"algorithm": "ppo", **TWO_STEPS, **small_buckets, **layout})
    assert_run_equals_oracle(run, Oracle(checkpoint(), RECORDS, Settings(kl_coef=0.3, estimator="gae")))


@pytest.mark.slow
@pytest.mark.parametrize("source", ["one_tied", "all_tied"])
def test_skipped_groups_leave_ranks_with_nothing(train, checkpoint, tmp_path, source):
    records = [
        {**RECORDS[0], "data_source": "tied"},
        {**RECORDS[2], "data_source": "tied" * (source == "all_tied") or "x"},
    ]
    changes = {"data.train_files": write_records(tmp_path / "rows.parquet", records), "data.train_batch_size": 2}
    run = train({**changes, RANKS: 2, "reward.custom_reward_function.name": "score_unless_tied"})
    assert run.metrics[0]["perf/saved_tokens/zero_advantage"] > 0
    assert_run_equals_oracle(run, Oracle(checkpoint(), records))
