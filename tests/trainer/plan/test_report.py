"""What the plan says of batches, data and rewards, held against a run."""

import subprocess
import sys

import numpy as np
import pytest

from conf.errors import ConfigError
from tests.support.plans import NO_DATA
from tests.support.reading import checked_job, lengths_of, write_json_lines
from tests.support.runs import ACTOR, MODEL, ROLLOUT

REWARD = "reward.custom_reward_function.path"
slow = pytest.mark.slow


@pytest.fixture
def on_cpu(one_step):
    return {**one_step, "device": "cpu"}


def test_batches_rows_and_savings_are_those_of_the_run(plan, train, on_cpu):
    lengths = sorted(lengths_of(checked_job(on_cpu)))
    changes = {"data.max_prompt_length": lengths[-1] - 1, "data.filter_overlong_prompts": True}
    changes |= {"data.train_batch_size": len(lengths) - 1, f"{ROLLOUT}.ignore_eos": True}
    changes |= {f"{ACTOR}.ppo_mini_batch_size": 1, "trainer.total_training_steps": None, "trainer.total_epochs": 2}
    kept, result = lengths[:-1], plan({**on_cpu, **changes})
    run = train({**changes, "trainer.skip_unneeded_work": False})
    responses = len(run.rollouts(1)) + len(run.rollouts(2))
    assert result.status == 0
    assert f"In all: {len(run.metrics)} steps, {len(run.gradients)} updates, {responses} responses." in result.out
    assert f"Training: {len(kept)} rows; dropped 1 overlong" in result.out
    assert f"median {np.percentile(kept, 50, method='higher')}," in result.out and f"longest {kept[-1]}." in result.out
    passes = 2  # The old pass and the update.
    unshared = run.metrics[0]["perf/total_num_tokens"] - len(run.rollouts(1))  # No last token is an input.
    saved = 1 - run.metrics[0]["perf/computed_tokens"] / passes / unshared
    assert f"{saved:.0%} with responses of 8" in result.out


@pytest.mark.parametrize(
    ("body", "status", "expected"),
    [
        ("return float(str(ground_truth) in solution_str)", 0, "compute_score: 1 and 0; 1 and 0; 1 and 0"),
        pytest.param(
            "return extra_info['missing']", 2, "failed on all 18 responses that were tried: KeyError", marks=slow
        ),
        pytest.param("import judge_client", 0, "compute_score: not checked", marks=slow),
        pytest.param("return 1 +", 2, "SyntaxError", marks=slow),
    ],
)
def test_each_reward_is_tried(plan, on_cpu, tmp_path, body, status, expected):
    (tmp_path / "mine.py").write_text(f"def compute_score(data_source, solution_str, ground_truth, extra_info): {body}")
    result = plan({**on_cpu, REWARD: tmp_path / "mine.py"})
    assert result.status == status and expected in result.out + result.err


def test_one_data_source_without_a_scorer_is_refused(plan, on_cpu, tmp_path):
    rows = [{"problem": "2 + 5?", "answer": "7", "data_source": source} for source in ("openai/gsm8k", "mine")]
    file = write_json_lines(tmp_path / "mixed.jsonl", rows * 4)
    result = plan({**on_cpu, "data.train_files": file, REWARD: None, "reward.functions": "data_source"})
    assert result.status == 2 and "There is no reward for the data_source 'mine'. Name one" in result.out + result.err


@slow
def test_a_job_for_accelerators_tries_its_rewards_before_it_joins_the_cluster(one_step, tmp_path):
    (tmp_path / "mine.py").write_text("def compute_score(**row): return row['solution']")
    with pytest.raises(ConfigError, match="failed on all 18 responses that were tried: KeyError"):
        checked_job(
            {**one_step, "device": "gpu", "ray_kwargs.ray_init.address": "127.0.0.1:1", REWARD: tmp_path / "mine.py"}
        )


def test_what_is_out_of_reach_is_listed_and_nothing_is_written(plan, on_cpu, tmp_path):
    absent = {REWARD: None, "reward.plugins": "/elsewhere/plugin.py", "reward.functions": "[mine]"}
    absent |= {"rollout": "vllm", f"{ROLLOUT}.python": "/elsewhere/python", "trainer.nnodes": 2}
    result = plan({**on_cpu, **NO_DATA, **absent, "trainer.default_local_dir": tmp_path / "run"})
    assert result.status == 0 and not (tmp_path / "run").exists()
    for what in ("hardware", "rewards", "data", "engine"):
        assert f"The {what}: not checked." in result.section("Not checked")
    count = result.section("Not checked").count(": not checked.")
    assert result.out.startswith(f"The plan holds, as far as it was checked: 0 warnings, {count} items not checked.\n")
    assert "have no effect" not in result.out


def test_only_the_idle_keys_that_were_typed_are_listed(plan, on_cpu):
    result = plan({**on_cpu, **NO_DATA, f"+{MODEL}.use_remove_padding": True, "reward_model.reward_manager": "naive"})
    names = [line.partition(":")[0].strip() for line in result.section("Keys that are accepted").splitlines()]
    assert sorted(names) == ["reward.reward_manager.name", "use_remove_padding"]


def test_host_memory_counts_the_pixels(plan):
    settings = {**NO_DATA, "device": "gpu", "data.max_prompt_length": 1024}
    # 1024 prompts of 1024 tokens, each of 2 frames x 32 x 32 x 3 bytes: two batches in Ray's store, one in vLLM.
    assert "18.0 GiB, of which pixels take up to 18.0 GiB" in plan(settings).section("Memory")
    assert "GiB of it for pixels" in plan({**settings, "data.train_batch_size": 2**17}).section("Warnings")


def test_a_short_engine_length_warns_and_a_bad_file_is_refused(plan, on_cpu, tmp_path):
    result = plan({**on_cpu, f"{ROLLOUT}.max_model_len": 512, "reward.timeout_s": None})
    assert result.status == 0 and f"set {ROLLOUT}.max_model_len=520" in result.section("Warnings")
    assert ": 1 warning, " in result.out.partition("\n")[0]
    (tmp_path / "rows.parquet").write_text("not parquet")
    refused = plan({**on_cpu, "data.train_files": tmp_path / "rows.parquet"})
    assert refused.status == 2 and refused.out.startswith("The job is refused: 1 problem, 0 warnings, ")


@slow
def test_without_an_accelerator_a_large_model_is_planned_for_gpus(plan, monkeypatch):
    monkeypatch.setattr("workers.device.detect_device", lambda: "cpu")
    settings = {**NO_DATA, f"{MODEL}.path": "Qwen/Qwen3-VL-30B-A3B-Instruct", "trainer.n_gpus_per_node": 8}
    assert "GPU 0 to 7" in plan({**settings, "trainer.device_memory_gb": 80}).section("Layout")
    assert "Use device=gpu" in plan({**settings, "device": "cpu", "trainer.device_memory_gb": 8}).err


@slow
def test_the_command_imports_no_optional_package_and_no_ray():
    code = (
        "import sys; from trainer.plan.__main__ import main; status = main(sys.argv[1:]); "
        "print(status, {'ray', 'vllm', 'sglang', 'megatron', 'wandb', 'swanlab'} & sys.modules.keys())"
    )
    arguments = ["model=qwen3vl_235b", f"{MODEL}.path=/elsewhere", "device=npu", "trainer.logger=[wandb,swanlab]"]
    arguments.append("data.train_files=/elsewhere/train.parquet")
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True)
    assert "A device has 64.0 GiB" in done.stdout and done.stdout.endswith("0 set()\n")
