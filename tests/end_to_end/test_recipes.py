"""Each workload's recipe in miniature, with its strategy and rewards, and with its own engine or the native one."""

import os

import psutil
import pytest

from tests.support.processes import assert_all_ended, staying_on_loopback, workers_of
from tests.support.ranks import run_on_forked_ranks
from tests.support.runs import ROLLOUT, Run, command, load_weights
from workers.reward.builtin.bertscore import BertScore

JOBS = {  # The packages that it needs, its executor, and its rewards.
    "geo3k_qwen3vl_235b": (("vllm", "megatron"), "ray", ["geo3k"]),
    "geo3k_qwen3vl_2b": (("sglang", "megatron"), "ray", ["math"]),
    "geo3k_qwen3vl_30b": (("vllm",), "ray", ["geo3k"]),
    "chexone_qwen25vl_3b": (("vllm",), "inline", ["reasoned_box", "choice", "grounding", "Report"]),
    "ui_qwen25vl_72b_lora": (("vllm",), "inline", ["ui_action", "think_answer_format"]),
}
WITH_ITS_ENGINE_IN_CI = "ui_qwen25vl_72b_lora"
OTHERS = [name for name in JOBS if name != WITH_ITS_ENGINE_IN_CI]


def cases(names, tier, is_needed=lambda package: True):
    packages = {name: filter(is_needed, JOBS[name][0]) for name in names}
    return [pytest.param(name, marks=[tier, *map(pytest.mark.backend, packages[name])]) for name in names]


def assert_trained(run, name):
    steps = [record for record in run.metrics if record["training/global_step"]]
    assert [record["training/global_step"] for record in steps] == [1, 2]
    for record in steps:
        assert record["critic/advantages/max"] > 0
        assert record["actor/grad_norm"] > 0
        assert not any(count for key, count in record.items() if key.startswith("rewards/failures"))
        # ms-swift's jobs truncate the distribution, so there only the product's own first-step check compares.
        assert record["rollout_corr/k3_kl"] < 1e-6 or not name.startswith("geo3k")
    for reward in JOBS[name][2]:
        spreads = [record[key] for record in steps if (key := f"rewards/{reward}/std") in record]
        assert max(spreads) > 0 or reward == "think_answer_format"  # No random text is only two blocks.
    assert steps[1]["actor/kl_loss"] > 1e-6
    assert all(weight.isfinite().all() for weight in load_weights(run.folder / "final").values())
    assert (run.folder / "final/adapter").exists() == name.endswith("lora")


@pytest.mark.parametrize("name", cases(OTHERS, pytest.mark.slow, lambda package: package == "megatron"))
def test_two_steps_train_with_the_native_engine(tmp_path, name):
    settings = {"recipe": f"{name}_mini", "rollout": "native", f"{ROLLOUT}.tensor_model_parallel_size": 1}
    run = run_on_forked_ranks(tmp_path, settings)
    assert run.status == 0
    assert_trained(run, name)


@pytest.mark.parametrize(
    "name", cases([WITH_ITS_ENGINE_IN_CI], pytest.mark.slow) + cases(OTHERS, pytest.mark.exhaustive)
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
    assert_trained(run, name)

    workers = workers_of(run.folder)
    engines, actors = ({own["pid"] for own in workers if own["role"] == role} for role in ("rollout", "actor"))
    assert engines - actors
    assert_all_ended(workers)
    assert [own for own in psutil.process_iter(["cwd"]) if own.info["cwd"] == str(tmp_path)] == []
