"""The plan's estimate of memory, against the peak on the traced GPU."""

from dataclasses import replace

import pytest

from tests.support.runs import ACTOR, FSDP, MODEL
from tests.support.traced_gpu.child import run_traced
from tests.support.traced_gpu.step import trace_step
from tests.support.traced_gpu.workload import Workload

RESHARD, NO_SYNC = f"{FSDP}.reshard_after_forward", f"{FSDP}.use_no_sync_for_gradient_accumulation"
LEANEST = (f"{MODEL}.enable_gradient_checkpointing=true", f"{RESHARD}=true", f"{NO_SYNC}=false")
SHALLOW = {"layers": 6, "blocks": 4}  # Less of the peak is then weights, so an error in the rest weighs more.
FULL_CACHE = f"{MODEL}.feature_cache_gb=0.06"  # The plan counts a full cache, and one step's pictures fill this one.
PORTABLE = f"{MODEL}.override_config.attn_implementation=sdpa"
IN_CI = {
    "8B, shallow": Workload("qwen3vl_8b", overrides=(f"{MODEL}.gradient_checkpointing_layers=3",), **SHALLOW),
    "30B, shallow, leanest": Workload("qwen3vl_30b", overrides=LEANEST, **SHALLOW),
    "2B, shallow, one rank": Workload("qwen3vl_2b", 1, **SHALLOW),
}
EXHAUSTIVE = {
    "2B": Workload("qwen3vl_2b"),
    "8B": Workload("qwen3vl_8b"),
    "30B": Workload("qwen3vl_30b"),
    "2B, one rank": Workload("qwen3vl_2b", 1),
    "2B, leanest": Workload("qwen3vl_2b", overrides=LEANEST),
    "2B, one rank, leanest": Workload("qwen3vl_2b", 1, LEANEST),
    "2B, frozen tower": Workload("qwen3vl_2b", overrides=(f"{MODEL}.freeze=[vision,aligner]", FULL_CACHE)),
    "2B, no resharding": Workload("qwen3vl_2b", overrides=(*LEANEST, f"{RESHARD}=false")),
    "2B, no sync": Workload("qwen3vl_2b", overrides=(*LEANEST, f"{NO_SYNC}=true")),
    "4B, LoRA, one rank": Workload("qwen3vl_4b", 1, (f"{MODEL}.lora_rank=32",)),
    "8B, LoRA": Workload("qwen3vl_8b", overrides=(f"{MODEL}.lora_rank=32",)),
    "8B, Ulysses 4": Workload("qwen3vl_8b", overrides=(f"{FSDP}.ulysses_sequence_parallel_size=4",)),
    "8B, 64 ranks": Workload("qwen3vl_8b", 64),
    "8B, 64 ranks, shards of 8": Workload("qwen3vl_8b", 64, (f"{FSDP}.fsdp_size=8",)),
    "Qwen2.5-VL-7B, SDPA": Workload("qwen25vl_7b", overrides=(PORTABLE,)),
    "Qwen2.5-VL-72B, 64 ranks": Workload("qwen25vl_72b", 64),
    "Qwen3-8B": Workload("qwen3_8b"),
    "Qwen3.5-4B, shallow, portable": Workload("qwen35_4b", overrides=(PORTABLE,), layers=8, blocks=4),
    "Qwen3.5-35B, shallow, portable, leanest": Workload(
        "qwen35_35b", overrides=(PORTABLE, *LEANEST), layers=4, blocks=4
    ),
}


def with_full_micro_batches(workload, folder):
    """Fills each micro-batch with two groups, as the plan assumes, and has gradients and moments present meanwhile."""
    actor = workload.config(folder).actor_rollout_ref.actor
    budget = 8192
    lengths = (f"data.max_prompt_length={budget * 7 // 64}", f"data.max_response_length={budget * 5 // 64}")
    # Offloaded moments come back with the first mini-batch's optimizer step.
    mini_batches = 2 if actor.fsdp_config.optimizer_offload else 1
    overrides = (*workload.overrides, *lengths, f"{ACTOR}.ppo_max_token_len_per_gpu={budget}")
    return replace(workload, overrides=overrides, groups=4, mini_batches=mini_batches, generates=False)


@pytest.mark.parametrize(
    "workload",
    [
        *(pytest.param(workload, id=name, marks=pytest.mark.slow) for name, workload in IN_CI.items()),
        *(pytest.param(workload, id=name, marks=pytest.mark.exhaustive) for name, workload in EXHAUSTIVE.items()),
    ],
)
def test_the_estimate_is_within_a_tenth_of_the_traced_peak(workload, tmp_path, request):
    workload = with_full_micro_batches(workload, tmp_path)
    phases, planned = run_traced(trace_step, workload), workload.planned_peaks()
    traced = {"actor": max(phases[name].peak_bytes for name in ("old log-probs", "update", "optimizer"))}
    if "ref" in planned:  # Under LoRA the reference is the actor itself.
        traced["ref"] = phases["reference"].peak_bytes
    for role, peak in traced.items():
        print(request.node.callspec.id, f"{role}: estimated {planned[role] / 2**30:.2f}, traced {peak / 2**30:.2f} GiB")
    assert {role: planned[role] for role in traced} == pytest.approx(traced, rel=0.1)
