"""Seconds per step, by phase, and peak memory, beside TRL's GRPOTrainer. docs/performance.md has the method."""

import argparse
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from PIL import Image

from recipe.writing import write_problems
from workers.device import Device
from workers.models.tiny import Shape, write_random_checkpoint

MODEL = Shape(
    hidden=256,
    layers=6,
    heads=4,
    kv_heads=2,
    vision_width=128,
    vision_blocks=6,
    vocabulary=8192,
    max_image_tokens=256,
    initial_scale=0.02,
)
# Qwen3-VL-2B's sizes.
GPU_MODEL = replace(
    MODEL,
    hidden=2048,
    layers=28,
    heads=16,
    kv_heads=8,
    vision_width=1024,
    vision_blocks=24,
    vision_head_dim=64,
    deepstack_blocks=(5, 11, 17),
    vocabulary=151936,
)
PROMPTS_PER_STEP = 2
KL_COEFFICIENT = 0.01
PHASES = ("update_weights", "gen", "reward", "old_log_prob", "ref", "update_actor", "step")


@dataclass(frozen=True)
class Workload:
    image_side: int
    n: int
    response_length: int
    frozen_tower: bool
    on_gpu: bool = False


WORKLOADS = {
    "image-heavy": Workload(image_side=512, n=8, response_length=64, frozen_tower=True),
    "long-answer": Workload(image_side=384, n=5, response_length=256, frozen_tower=False),
}


def write_data(file: Path, workload: Workload, steps: int) -> None:
    """Every picture is new, so no step finds its features in a cache."""
    noise = np.random.default_rng(0)
    shape = (workload.image_side, workload.image_side, 3)
    pictures = (Image.fromarray(noise.integers(0, 256, shape, dtype=np.uint8)) for _ in range(steps * PROMPTS_PER_STEP))
    write_problems(file, "noise", "What is the value of x in the figure?", ((picture, "x") for picture in pictures))


def lookonce_command(model: Path, data: Path, out: Path, workload: Workload, steps: int) -> list[str]:
    settings = {
        "device": "gpu" if workload.on_gpu else "cpu",
        "rollout": "native",
        "trainer.executor": "inline" if workload.on_gpu else "ray",
        "trainer.export_dtype": "bf16",
        "data.train_files": data,
        "data.train_batch_size": PROMPTS_PER_STEP,
        "data.max_response_length": workload.response_length,
        "actor_rollout_ref.model.path": model,
        "actor_rollout_ref.model.freeze": "[vision]" if workload.frozen_tower else "[]",
        "actor_rollout_ref.model.enable_gradient_checkpointing": False,
        "actor_rollout_ref.actor.use_kl_loss": True,
        "actor_rollout_ref.actor.kl_loss_coef": KL_COEFFICIENT,
        "actor_rollout_ref.rollout.n": workload.n,
        "actor_rollout_ref.rollout.ignore_eos": True,
        "reward.custom_reward_function.path": "pkg://recipe.smoke.reward",
        "trainer.total_training_steps": steps,
        "trainer.default_local_dir": out,
    }
    return [sys.executable, "-m", "trainer.main_ppo", *(f"{key}={value}" for key, value in settings.items())]


def trl_command(model: Path, data: Path, out: Path, workload: Workload, steps: int) -> list[str]:
    settings = {**vars(workload), "prompts": PROMPTS_PER_STEP, "kl_coefficient": KL_COEFFICIENT, "steps": steps}
    settings |= {"model": str(model), "data": str(data), "out": str(out)}
    return [sys.executable, str(Path(__file__).with_name("benchmark_trl.py")), json.dumps(settings)]


def run_watching_memory(command: list[str], log: Path) -> float:
    """Peak GiB over the whole process tree. Proportional set size counts shared pages once."""
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    peak = 0
    with (
        log.open("w") as output,
        psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=environment) as run,
    ):
        while run.poll() is None:
            try:
                peak = max(peak, sum(member.memory_full_info().pss for member in [run, *run.children(recursive=True)]))
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.5)
    if run.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{log.read_text()}")
    return peak / 2**30


def measure(name: str, scratch: Path, model: Path, steps: int, on_gpu: bool) -> None:
    workload, data = replace(WORKLOADS[name], on_gpu=on_gpu), scratch / f"{name}.parquet"
    write_data(data, workload, steps)
    print(f"\n{name}: {workload}")
    print(f"{'':10}" + "".join(f"{column:>15}" for column in (*PHASES, "peak GiB")))
    step_seconds = {}
    for side, command in (("LookOnce", lookonce_command), ("TRL", trl_command)):
        out = scratch / f"{name}-{side}"
        peak = run_watching_memory(command(model, data, out, workload, steps), out.with_suffix(".log"))
        records = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()][1:]
        if any(record["response_length/mean"] != workload.response_length for record in records):
            sys.exit(f"{side} did not generate responses of {workload.response_length} tokens.")
        if on_gpu:
            peak = max(record["actor/perf/max_memory_allocated_gb"] for record in records)
        shutil.rmtree(out)
        seconds = {phase: median(record.get(f"timing_s/{phase}", 0) for record in records) for phase in PHASES}
        print(f"{side:10}" + "".join(f"{value:15.2f}" for value in (*seconds.values(), peak)), flush=True)
        step_seconds[side] = seconds["step"]
    print(f"LookOnce is {step_seconds['TRL'] / step_seconds['LookOnce']:.1f}x as fast as TRL")


def measure_data_check(rows: int) -> None:
    """In a process of its own, with empty caches."""
    with tempfile.TemporaryDirectory() as scratch:
        caches = {"LOOKONCE_CACHE": f"{scratch}/cache", "HF_DATASETS_CACHE": f"{scratch}/datasets"}
        command = [sys.executable, str(Path(__file__).with_name("benchmark_data.py")), scratch, str(rows)]
        subprocess.run(command, env={**os.environ, **caches}, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=WORKLOADS, action="append", help="default: all")
    parser.add_argument("--steps", type=int, default=3, help="steps timed, after one that is not (default: 3)")
    parser.add_argument("--data", type=int, nargs="+", metavar="ROWS", help="time the data check instead")
    parser.add_argument("--gpu", action="store_true", help="Qwen3-VL-2B's sizes in bf16 on one GPU, without Ray")
    parser.add_argument("--sharding", action="store_true", help="measure memory per rank on 1 and 4 ranks instead")
    parser.add_argument("--plan", action="store_true", help="hold the plan's memory estimate against four runs instead")
    arguments = parser.parse_args()
    if arguments.sharding:
        sys.exit(subprocess.run([sys.executable, Path(__file__).with_name("benchmark_sharding.py")]).returncode)
    if arguments.plan:
        root = Path(__file__).parents[1]
        sys.exit(subprocess.run([sys.executable, "-m", "scripts.benchmark_plan"], cwd=root).returncode)
    if arguments.data:
        for rows in arguments.data:
            measure_data_check(rows)
        return
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if not importlib.util.find_spec("trl"):
        parser.error("TRL is not installed. Run `pip install -r requirements-dev.txt`.")
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        write_random_checkpoint(model, "tiny_qwen3vl", GPU_MODEL if arguments.gpu else MODEL)
        hardware = Device.of_kind("cuda" if arguments.gpu else "cpu", None).describe()
        print(f"Median seconds over {arguments.steps} steps, on {hardware}")
        for name in arguments.shape or WORKLOADS:
            measure(name, Path(scratch), model, arguments.steps + 1, arguments.gpu)


if __name__ == "__main__":
    main()
