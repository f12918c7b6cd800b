"""What a step does on a GPU, counted on the traced one."""

from dataclasses import replace

import pytest

from tests.support.runs import ACTOR, FSDP, MODEL, ROLLOUT
from tests.support.traced_gpu.child import run_traced
from tests.support.traced_gpu.step import trace_step, trace_steps
from tests.support.traced_gpu.workload import Workload

pytestmark = pytest.mark.slow

# Qwen3-VL-2B's, as published.
LAYERS, BLOCKS, PARAMETERS = 28, 24, 2_127_532_032
PER_LAYER, PER_BLOCK = 50_336_000, 12_596_224
IMAGE_TOKENS, BYTES_PER_IMAGE_TOKEN = 256, 32 * 32 * 3 * 2  # Each patch holds two frames.
PROMPT = f"data.max_prompt_length={IMAGE_TOKENS + Workload.text_tokens}"
SHALLOW = Workload(layers=3, blocks=4, groups=2, overrides=(PROMPT, "data.max_response_length=8"))
SHALLOW_PARAMETERS = PARAMETERS - (LAYERS - SHALLOW.layers) * PER_LAYER - (BLOCKS - SHALLOW.blocks) * PER_BLOCK
KEEPS_AND_SYNCS = (f"{FSDP}.reshard_after_forward=false", f"{FSDP}.use_no_sync_for_gradient_accumulation=false")
FLASH = "_flash_attention_forward"


def with_overrides(workload, *overrides):
    return replace(workload, overrides=(*workload.overrides, *overrides))


def test_a_whole_qwen3_vl_2b_step():
    tokens = 100
    phases = run_traced(trace_step, Workload(groups=2, overrides=(PROMPT, f"data.max_response_length={tokens}")))
    assert phases["weight sync"].collective_bytes == 2 * PARAMETERS

    # Attention takes one call a block. A layer takes one for prompts alone, and two with responses.
    forward = BLOCKS + 2 * LAYERS
    passes = {"prefill": BLOCKS + LAYERS, "old log-probs": forward, "reference": forward, "update": forward}
    for name, calls in passes.items():
        assert phases[name].kernels[FLASH] == calls, name
        pixels = max(phases[name].copies, key=lambda copy: copy.size)
        assert (pixels.dtype, pixels.size) == ("uint8", 2 * IMAGE_TOKENS * BYTES_PER_IMAGE_TOKEN), name
        assert phases[name].totals()["upload_bytes"] < 1.1 * pixels.size, name
    assert phases["update"].kernels["_flash_attention_backward"] == forward

    # The update gathers each weight once in bf16, and sums each gradient in fp32.
    assert phases["update"].collective_bytes == pytest.approx((2 + 4) * PARAMETERS, rel=1e-3)
    assert phases["optimizer"].kernels["_fused_adamw_"] == 1 == phases["optimizer"].syncs.total()

    # A sync inside a graph would have raised. One pass loads the kernels, and all others replay one graph.
    decoding = phases["decoding"]
    assert decoding.graph_captures <= 1 and decoding.graph_replays >= tokens - 1
    assert decoding.syncs.total() <= tokens / 8
    assert decoding.kernels["paged_attention"] == tokens * LAYERS
    assert decoding.kernels["mm"] == tokens * (4 * LAYERS + 1)  # q, k and v are one product, as are gate and up.


@pytest.mark.parametrize(
    ("model", "overrides", "groups", "lengths", "least"),
    [
        ("qwen3vl_2b", (f"{ACTOR}.ppo_max_token_len_per_gpu=8192",), 4, (384, 735), 0.45),
        ("qwen3vl_30b", ("recipe=geo3k_qwen3vl_30b",), 5, (384, 600), 0.20),
    ],
    ids=["2B", "30B recipe"],
)
def test_the_updates_syncs_and_modelled_mfu_ceiling(model, overrides, groups, lengths, least):
    limits = f"data.max_prompt_length={lengths[0]}", f"data.max_response_length={lengths[1]}"
    workload = Workload(model, overrides=(*overrides, *limits), groups=groups, generates=False)
    update = run_traced(trace_step, workload)["update"]
    print(f"{update.syncs.total()} syncs, {update.mfu_ceiling:.1%}, {update.milliseconds()}, {update.totals()}")
    assert update.micro_batches == 2 and update.syncs.total() <= 4
    assert update.mfu_ceiling >= least


def test_decoding_with_experts_and_top_p_has_no_sync_inside_its_graph():
    workload = with_overrides(SHALLOW, f"{ROLLOUT}.top_p=0.9")
    decoding = run_traced(trace_step, replace(workload, model="qwen3vl_30b"))["decoding"]
    assert (decoding.graph_captures, decoding.graph_replays) == (1, 7)
    assert decoding.kernels["_grouped_mm"] == 2 * SHALLOW.layers * 8


@pytest.mark.parametrize("frozen", ["[]", "[vision,aligner]"])
@pytest.mark.parametrize("model", ["qwen3vl_2b", "qwen25vl_3b"])
def test_syncs_and_kernels_do_not_grow_with_the_pictures(model, frozen):
    workload = replace(with_overrides(SHALLOW, f"{MODEL}.freeze={frozen}"), model=model, generates=False)
    few, many = run_traced(trace_steps, workload, replace(workload, pictures=8))
    for name in ("old log-probs", "reference", "update"):
        assert many[name].syncs == few[name].syncs, name
        assert many[name].kernels == few[name].kernels, name
    # The first pass is the one that runs a frozen tower.
    assert many["old log-probs"].kernels[FLASH] == workload.blocks + 2 * workload.layers


@pytest.mark.parametrize(
    ("ranks", "overrides", "each_time", "once"),
    [
        (8, (), (0, 0), (2, 2 + 4)),
        (1, (), (0, 0), (0, 0)),
        (16, (f"{FSDP}.fsdp_size=8", *KEEPS_AND_SYNCS), (1, 4), (2, 2 + 4 / 8)),
    ],
    ids=["as planned", "one rank", "hybrid"],
)
def test_what_an_update_communicates_for_each_micro_batch_and_what_only_once(ranks, overrides, each_time, once):
    """Each pair has the collectives for an FSDP unit, and the bytes for a weight."""
    workload = with_overrides(SHALLOW, f"{ACTOR}.ppo_micro_batch_size_per_gpu=5", *overrides)
    workload = replace(workload, ranks=ranks, generates=False)
    two, three = (step["update"] for step in run_traced(trace_steps, workload, replace(workload, groups=3)))
    units = SHALLOW.layers + SHALLOW.blocks + 1
    for counts, micro_batches in ((two, 2), (three, 3)):
        collectives, size = (micro_batches * each + extra for each, extra in zip(each_time, once, strict=True))
        assert counts.collectives == collectives * units
        assert counts.collective_bytes == pytest.approx(size * SHALLOW_PARAMETERS, rel=1e-3)
    assert ("_chunk_cat" in two.kernels or "chunk_cat" in two.kernels) == (ranks > 1)  # FSDP's copy of the gradients.


@pytest.mark.parametrize("ranks", [1, 64])
def test_offload_goes_through_pinned_memory_and_does_not_block(ranks):
    keys = (f"{FSDP}.param_offload", f"{FSDP}.optimizer_offload", "actor_rollout_ref.ref.fsdp_config.param_offload")
    phases = run_traced(trace_step, replace(with_overrides(SHALLOW, *(f"{key}=true" for key in keys)), ranks=ranks))
    moved = {name: [copy for copy in counts.copies if copy.is_pinned] for name, counts in phases.items()}
    assert not any(copy.is_blocking for copies in moved.values() for copy in copies)
    assert moved["offload"] == phases["offload"].copies
    assert phases["offload"].syncs.total() <= 5  # One for each role's weights or moments that leave.

    shard = SHALLOW_PARAMETERS / ranks
    # In bytes for each of the rank's weights: 4 for a master, 8 for its moments, 2 for the reference's.
    # The actor leaves for the engine with its moments, and for the reference without.
    expected = {"offload": 4 + 8 + 4 + 2, "weight sync": 4, "old log-probs": 4, "reference": 2, "update": 4}
    for name, size in {**expected, "optimizer": 8}.items():
        of_weights = sum(copy.size for copy in moved[name] if copy.dtype != "uint8")  # Micro-batches go as bytes.
        assert of_weights == pytest.approx(size * shard, rel=0.01), name
