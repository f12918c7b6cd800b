"""The plan takes each family with the engines and backends that it has, and refuses the others."""

import pytest

from tests.support.runs import MODEL, ROLLOUT
from tests.support.samples import records_for, write_records

WITHOUT_SGLANG = ("tiny_internvl3", "tiny_glm4v", "tiny_qwen2vl", "tiny_smolvlm2", "tiny_gemma3")


@pytest.fixture
def plan_of(plan, checkpoint, tmp_path):
    def run(family, changes):
        rows = write_records(tmp_path / "rows.parquet", records_for(family))
        job = {f"{MODEL}.path": checkpoint(family), "data.train_files": rows, "data.train_batch_size": 4}
        return plan(job | {"device": "gpu", "trainer.n_gpus_per_node": 2, "reward": "math"} | changes)

    return run


@pytest.mark.slow
@pytest.mark.parametrize("family", WITHOUT_SGLANG)
def test_a_family_is_planned_for_vllm_and_refused_for_sglang_and_megatron(plan_of, family):
    accepted = plan_of(family, {"rollout": "vllm", f"{ROLLOUT}.tensor_model_parallel_size": 2})
    assert accepted.status == 0, accepted.err
    assert "vision heads" in accepted.section("Rules") and "Image 1: " in accepted.out
    refused = plan_of(family, {"rollout": "sglang", "strategy": "megatron"})
    assert refused.status == 2
    assert "Use rollout=vllm or rollout=native." in refused.err and "does not train with Megatron" in refused.err


@pytest.mark.slow
def test_vllm_caches_a_delta_nets_prefixes_only_with_chunks(plan_of):
    unchunked = {"rollout": "vllm", f"{ROLLOUT}.enable_chunked_prefill": False}
    refused = plan_of("tiny_qwen35", unchunked)
    assert refused.status == 2 and "only at the ends of chunks" in refused.err
    assert plan_of("tiny_qwen35", unchunked | {f"{ROLLOUT}.enable_prefix_caching": False}).status == 0
