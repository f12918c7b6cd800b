"""Whole jobs through Ray, with the real vLLM and SGLang."""

from collections import Counter

import psutil
import pytest

from tests.support.comparison import assert_run_equals_oracle
from tests.support.engines import case
from tests.support.megatron_runs import layout, needs_megatron, with_gradients
from tests.support.oracle import Oracle
from tests.support.processes import assert_all_ended, staying_on_loopback, workers_of
from tests.support.runs import MODEL, RANKS, ROLLOUT, Run, as_arguments, command, read_lines
from tests.support.samples import RECORDS, noise, record, write_adapter, write_records
from workers.models.tiny import Shape

TWO, TP = {RANKS: 2}, {f"{ROLLOUT}.tensor_model_parallel_size": 2}
APART = {RANKS: 1, "actor_rollout_ref.hybrid_engine": False, f"{ROLLOUT}.n_gpus_per_node": 2}
WHOLE_TOWER = {
    f"{ROLLOUT}.engine_kwargs.vllm.mm_encoder_tp_mode": "data",
    f"{ROLLOUT}.engine_kwargs.sglang.mm_enable_dp_encoder": True,
}
JOBS = {  # The family, the parts with an adapter, and the layout.
    "one_rank": ("tiny_qwen25vl", None, {}),
    "two_replicas": ("tiny_qwen3vl", None, TWO),
    "tensor_parallel": ("tiny_qwen3vl", None, TWO | TP),
    "tensor_parallel_moe": ("tiny_qwen3vl_moe", None, TWO | TP),
    "tensor_parallel_whole_tower": ("tiny_qwen25vl", None, TWO | TP | WHOLE_TOWER),
    "own_pool": ("tiny_qwen25vl", None, APART | TP),
    "adapter": ("tiny_qwen3vl", "decoder", {}),
    "adapter_tensor_parallel": ("tiny_qwen25vl", "decoder", TWO | TP),
    "merged_adapter": ("tiny_qwen3vl", "all", TWO),
}
CASES = [case(engine, *job, id=f"{engine}-{name}") for engine in ("vllm", "sglang") for name, job in JOBS.items()]
# The one that CI runs has the most parts: Megatron's shards of a MoE go to an engine that is sharded too.
CASES.append(
    pytest.param(
        "vllm",
        "tiny_qwen3vl_moe",
        None,
        layout(2, tp=2, ep=2) | TP,
        marks=[pytest.mark.slow, pytest.mark.backend("vllm"), needs_megatron],
        id="vllm-megatron_moe",
    )
)


@pytest.mark.parametrize(("engine", "family", "parts", "changes"), CASES)
def test_three_steps_equal_the_oracle_on_loopback_and_leave_no_process(
    one_step, checkpoint, tmp_path, monkeypatch, engine, family, parts, changes
):
    """The rate is high, and every step sees the same images."""
    adapter = parts and write_adapter(tmp_path / "adapter", checkpoint(family), parts)
    settings = {"device": "cpu", **one_step, **changes, "rollout": engine, f"{MODEL}.path": checkpoint(family)}
    settings |= {f"{MODEL}.lora_adapter_path": adapter, "trainer.total_training_steps": 3, "trainer.save_freq": 1}
    settings |= {"trainer.default_local_dir": "run", "trainer.rollout_data_dir": "run/rollouts"}
    settings |= {f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes": 0.5}
    monkeypatch.setenv("LOOKONCE_TEST_WITNESS", str(witness := tmp_path / "witness"))
    with staying_on_loopback(tmp_path) as strace:
        result = command(*as_arguments(settings), prefix=strace, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
    run = Run(tmp_path / "run")
    assert [step["rollout_corr/k3_kl"] < 1e-6 for step in run.metrics] == [True] * 3
    assert_run_equals_oracle(with_gradients(run), Oracle(checkpoint(family), RECORDS, adapter=adapter))
    if (engine, family) == ("vllm", "tiny_qwen3vl_moe") and witness.exists():  # Only the CPU shims count.
        # Each rank loads a layer's experts in one call, which vLLM first tries on the meta device.
        assert sum("expert_loads" in note for note in read_lines(witness)) == 2 * 2 * Shape.layers * len(run.metrics)

    workers = workers_of(run.folder)
    engines, actors = ({own["pid"] for own in workers if own["role"] == role} for role in ("rollout", "actor"))
    assert engines - actors
    assert_all_ended(workers)
    assert [own for own in psutil.process_iter(["cwd"]) if own.info["cwd"] == str(tmp_path)] == []


@pytest.mark.parametrize("engine", [case("vllm", id="vllm"), case("sglang", id="sglang")])
def test_an_entrys_own_size_holds_past_the_engines_limits(train, tmp_path, engine):
    large = {**noise(64, 64), "resized_height": 640, "resized_width": 320}
    file = write_records(tmp_path / "rows.parquet", [record("<image><image>", [large, noise(90, 90)])])
    settings = {"data.train_files": file, "data.max_pixels": 4096, "data.train_batch_size": 1}
    run = train({**settings, "rollout": engine, f"{ROLLOUT}.max_num_batched_tokens": 64, f"{ROLLOUT}.max_num_seqs": 4})
    assert max(Counter(run.rollouts()[0]["prompt_ids"]).values()) == 20 * 10 + 2 * 2
    assert run.metrics[0]["rollout_corr/k3_kl"] < 1e-6
