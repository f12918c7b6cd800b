"""Measures the CPU time of one weight sync to vLLM, for a model with Qwen3-VL-30B's counts and negligible sizes.

It needs vLLM. Without a GPU, run it under tests/cpu_backends.sh.
"""

import contextlib
import json
import tempfile
from pathlib import Path
from statistics import median

import psutil

from trainer.cli.compose import compose_runs
from trainer.plan.check import check_job
from trainer.roles.worker_groups import Roles
from workers.cluster.inline import InlineExecutor
from workers.models.families.tiny_qwen import Shape, write_random_checkpoint

SHAPE = Shape(hidden=64, heads=2, layers=48, experts=128, expert_width=8)
SYNCS = 5


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(InlineExecutor({})) as executor:
        model, rows = Path(scratch, "model"), Path(scratch, "rows.jsonl")
        write_random_checkpoint(model, "tiny_qwen3vl_moe", SHAPE)
        rows.write_text(json.dumps({"prompt": "What is 1 + 1?", "answer": "2"}) + "\n")
        settings = {
            "rollout": "vllm",
            "trainer.executor": "inline",
            "data.train_files": rows,
            "data.train_batch_size": 1,
            "data.max_response_length": 8,
            "actor_rollout_ref.model.path": model,
            "actor_rollout_ref.rollout.max_num_seqs": 8,
            "actor_rollout_ref.rollout.max_num_batched_tokens": 128,
            "reward.custom_reward_function.path": "pkg://recipe.smoke.reward",
        }
        (config,) = compose_runs([f"{key}={value}" for key, value in settings.items()])
        roles = Roles(check_job(config), executor)
        roles.start()
        sides = {"vLLM": psutil.Process(executor.models.process.workers["rollout"].pid), "the rank": psutil.Process()}
        roles.rollout.sync_weights()  # The first one also imports.
        seconds: dict[str, list[float]] = {name: [] for name in sides}
        for _ in range(SYNCS):
            roles.actor.version += 1
            before = {name: cpu_seconds(process) for name, process in sides.items()}
            roles.rollout.sync_weights()
            for name, process in sides.items():
                seconds[name].append(cpu_seconds(process) - before[name])
    print(f"CPU seconds of a sync of {SHAPE.layers} layers x {SHAPE.experts} experts; medians of {SYNCS}")
    for name, values in seconds.items():
        print(f"{name:10}{median(values):6.2f}")


if __name__ == "__main__":
    main()
