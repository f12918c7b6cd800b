"""Each workload's recipe in miniature, with its real engine and strategy."""

import os

import psutil
import pytest

from tests.support.processes import assert_all_ended, staying_on_loopback, workers_of
from tests.support.runs import Run, command, load_weights
from workers.reward.builtin.bertscore import BertScore

JOBS = {  # The packages that it needs, its executor, and its rewards.
    "geo3k_qwen3vl_235b": (("vllm", "megatron"), "ray", ["geo3k"]),
    "geo3k_qwen3vl_2b": (("sglang", "megatron"), "ray", ["math"]),
    "geo3k_qwen3vl_30b": (("vllm",), "ray", ["geo3k"]),
    "chexone_qwen25vl_3b": (("vllm",), "inline", ["reasoned_box", "choice", "grounding", "Report"]),
    "ui_qwen25vl_72b_lora": (("vllm",), "inline", ["ui_action", "think_answer_format"]),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=list(map(pytest.mark.backend, JOBS[name][0]))) for name in JOBS]
)
def test_two_steps_train_offline_on_loopback_and_leave_no_process(tmp_path, name):
    _, executor, rewards = JOBS[name]
    if "Report" in rewards:
        BertScore()  # Downloads its model, once.
    arguments = [f"recipe={name}_mini", f"trainer.executor={executor}", "trainer.default_local_dir=run"]
    with staying_on_loopback(tmp_path) as strace:
        result = command(*arguments, prefix=strace, cwd=tmp_path, env={**os.environ, "HF_HUB_OFFLINE": "1"})
        assert result.returncode == 0, result.stderr
    run = Run(tmp_path / "run")
    steps = [record for record in run.metrics if record["training/global_step"]]
    assert [record["training/global_step"] for record in steps] == [1, 2]
    for record in steps:
        assert record["critic/advantages/max"] > 0
        assert record["actor/grad_norm"] > 0
        assert not any(count for key, count in record.items() if key.startswith("rewards/failures"))
        # ms-swift's jobs truncate the distribution, so there only the product's own first-step check compares.
        assert record["rollout_corr/k3_kl"] < 1e-6 or not name.startswith("geo3k")
    for reward in rewards:
        spreads = [record[key] for record in steps if (key := f"rewards/{reward}/std") in record]
        assert max(spreads) > 0 or reward == "think_answer_format"  # No random text is only two blocks.
    assert steps[1]["actor/kl_loss"] > 1e-6
    assert all(weight.isfinite().all() for weight in load_weights(run.folder / "final").values())
    assert (run.folder / "final/adapter").exists() == name.endswith("lora")

    workers = workers_of(run.folder)
    engines, actors = ({own["pid"] for own in workers if own["role"] == role} for role in ("rollout", "actor"))
    assert engines - actors
    assert_all_ended(workers)
    assert [own for own in psutil.process_iter(["cwd"]) if own.info["cwd"] == str(tmp_path)] == []
