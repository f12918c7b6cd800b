"""Compares the plan's memory estimate with the ranks' measured peak, on jobs of different shapes."""

import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from PIL import Image

from scripts.benchmarks.sharding import GIB, MemoryGauge
from trainer.cli.compose import compose_runs
from trainer.metrics.step import StepMetrics
from trainer.plan.check import check_job
from trainer.plan.layout_check import LayoutCheck
from trainer.roles.worker_groups import Roles
from trainer.step.ppo import PPOStep
from workers.cluster.executors import open_executor
from workers.cluster.group import WorkerGroup
from workers.cluster.loopback import prepare_environment
from workers.models.tiny import Shape, write_random_checkpoint

MODEL, ACTOR = "actor_rollout_ref.model", "actor_rollout_ref.actor"
SMALL = Shape(512, 8, 8, 2, vision_width=256, vision_blocks=4, max_image_tokens=1024, initial_scale=0.02)
# Each job has a tiny model's name and shape, the side of its images in pixels, and extra arguments.
JOBS: dict[str, tuple[str, Shape, int, str]] = {
    "weights": ("tiny_qwen3vl", replace(SMALL, hidden=1024, layers=12), 128, "data.max_response_length=8"),
    "activations": (
        "tiny_qwen3vl",
        SMALL,
        640,
        f"data.max_response_length=256 actor_rollout_ref.rollout.n=8 {MODEL}.enable_gradient_checkpointing=false",
    ),
    "logits, LoRA": (
        "tiny_qwen25vl",
        replace(SMALL, vocabulary=151936),
        448,
        f"data.max_response_length=128 {MODEL}.lora_rank=8 {MODEL}.freeze=[vision,aligner]",
    ),
    "2 ranks, PPO": (
        "tiny_qwen3vl_moe",
        replace(SMALL, hidden=1536, heads=12, layers=16, vocabulary=16384),
        256,
        "data.max_response_length=16 trainer.n_gpus_per_node=2 algorithm=ppo",
    ),
}


def measure(folder: Path, name: str, shape: Shape, side: int, extra_arguments: str) -> tuple[float, float]:
    """Returns the estimated and the measured peak bytes of a rank.

    It runs two steps, since the second is the first that begins with AdamW's moments.
    """
    write_random_checkpoint(folder, name, shape)
    Image.effect_noise((side, side), 64).save(folder / "noise.png")
    row = json.dumps({"problem": "<image>What is this?", "images": ["noise.png"], "answer": "a"})
    (folder / "rows.jsonl").write_text(f"{row}\n" * 4)
    arguments = ["recipe=smoke", "device=cpu", f"{MODEL}.path={folder}", f"data.train_files={folder}/rows.jsonl"]
    arguments += ["data.max_prompt_length=1024", "data.train_batch_size=2", "trainer.skip_unneeded_work=false"]
    arguments += ["actor_rollout_ref.rollout.ignore_eos=true", f"{ACTOR}.ppo_micro_batch_size_per_gpu=8"]
    (config,) = compose_runs([*arguments, *extra_arguments.split()])
    job = check_job(config)
    phases = LayoutCheck(config, job.models, job.longest_prompt).memory().pools["actor"].phases
    with open_executor("ray", config.ray_kwargs.ray_init) as executor:
        roles = Roles(job, executor)
        gauges = WorkerGroup("gauge", roles.pools["actor"], MemoryGauge)
        gauges.wait_until_started()
        roles.start()
        algorithm = PPOStep(job, roles)
        for step in (1, 2):
            algorithm.run(step, StepMetrics(step))
        peak = max(reading["peak"] for reading in gauges.broadcast(MemoryGauge.read))
    return max(use.total for use in phases.values()), peak


def main() -> None:
    # A freed tensor then leaves the process, so that resident memory is what a device's allocator would report.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    prepare_environment(None)
    for label, job in JOBS.items():
        with tempfile.TemporaryDirectory() as scratch:
            estimate, peak = measure(Path(scratch), *job)
        print(f"{label}: estimated {estimate / GIB:.2f} GiB, measured {peak / GIB:.2f} GiB, {estimate / peak - 1:+.0%}")


if __name__ == "__main__":
    main()
