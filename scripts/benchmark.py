"""Seconds per step, by phase, and peak memory, beside TRL and ms-swift. docs/performance.md has the method."""

import argparse
import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from PIL import Image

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
QUESTION = "What is the value of x in the figure?"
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
IDLE = Workload(image_side=64, n=2, response_length=1, frozen_tower=True)
ROOT = Path(__file__).parents[1]
OTHERS = {
    "stock": ("benchmarks.stock", "run beside stock Transformers: at n=1, or with --gpu on published architectures"),
    "scale": ("benchmarks.scale", "measure the driver's share of a step, and ten times the prompts"),
    "sharding": ("benchmarks.sharding", "measure memory per rank on 1 and 4 ranks"),
    "plan": ("benchmarks.plan", "hold the plan's memory estimate against four runs"),
}

Record = dict[str, float]
Side = Callable[[Path, Path, Path, Workload, int], list[str]]  # Model, data, output folder, shape, steps -> command.


def write_data(file: Path, workload: Workload, steps: int) -> None:
    """Every picture is new, so no step finds its features in a cache."""
    from recipe.writing import write_problems  # It needs PyArrow, which the GPU benchmark does without.

    noise = np.random.default_rng(0)
    shape = (workload.image_side, workload.image_side, 3)
    pictures = (Image.fromarray(noise.integers(0, 256, shape, dtype=np.uint8)) for _ in range(steps * PROMPTS_PER_STEP))
    write_problems(file, "noise", QUESTION, ((picture, "x") for picture in pictures))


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


def compiled_command(model: Path, data: Path, out: Path, workload: Workload, steps: int) -> list[str]:
    return [*lookonce_command(model, data, out, workload, steps), "actor_rollout_ref.rollout.use_torch_compile=true"]


def peer_command(
    module: str, python: str, model: Path, data: Path, out: Path, workload: Workload, steps: int
) -> list[str]:
    settings = {**vars(workload), "prompts": PROMPTS_PER_STEP, "kl_coefficient": KL_COEFFICIENT, "steps": steps}
    settings |= {"model": str(model), "data": str(data), "out": str(out)}
    return [python, "-m", f"scripts.{module}", json.dumps(settings)]


def run(side: Side, model: Path, workload: Workload, steps: int, watch_memory: bool) -> tuple[list[Record], float]:
    """The steps' metrics, and peak GiB over the process tree. Proportional set size counts shared pages once."""
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    peak = 0
    with tempfile.TemporaryDirectory() as scratch:
        data, out, log = (Path(scratch, name) for name in ("data.parquet", "out", "log"))
        write_data(data, workload, steps)
        command = side(model, data, out, workload, steps)
        with (
            log.open("w") as output,
            psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=environment, cwd=ROOT) as process,
        ):
            while watch_memory and process.poll() is None:
                with contextlib.suppress(psutil.NoSuchProcess):
                    tree = [process, *process.children(recursive=True)]
                    peak = max(peak, sum(member.memory_full_info().pss for member in tree))
                time.sleep(0.02)
        if process.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{log.read_text()}")
        records = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    if any(record["response_length/mean"] != workload.response_length for record in records):
        sys.exit(f"{' '.join(command)} did not generate responses of {workload.response_length} tokens.")
    return records, peak / 2**30


def compare_times(sides: dict[str, Side], model: Path, workload: Workload, steps: int, rounds: int) -> None:
    """The sides take turns, since a machine's speed drifts. Reading a process's memory would slow it."""
    records: dict[str, list[Record]] = {name: [] for name in sides}
    for name in list(sides) * rounds:
        records[name] += run(sides[name], model, workload, steps + 1, watch_memory=False)[0][1:]
    print(f"{'':10}" + "".join(f"{column:>15}" for column in (*PHASES, "ratio")))
    ours = median(record["timing_s/step"] for record in records["LookOnce"])
    for name, own in records.items():
        seconds = [median(record.get(f"timing_s/{phase}", 0) for record in own) for phase in PHASES]
        print(f"{name:10}" + "".join(f"{value:15.2f}" for value in (*seconds, seconds[-1] / ours)), flush=True)
        if workload.on_gpu:
            print(f"{'':10}peak {max(record['actor/perf/max_memory_allocated_gb'] for record in own):.1f} GiB")


def compare_memory(sides: dict[str, Side], model: Path, workload: Workload, steps: int) -> None:
    """Idle is the same program on a job with next to nothing to hold."""
    print(f"{'':10}" + "".join(f"{column:>15}" for column in ("peak GiB", "idle", "above idle")))
    with tempfile.TemporaryDirectory() as smallest:
        write_random_checkpoint(Path(smallest), "tiny_qwen3vl", Shape())
        for name, side in sides.items():
            peak = run(side, model, workload, steps + 1, watch_memory=True)[1]
            idle = run(side, Path(smallest), IDLE, steps + 1, watch_memory=True)[1]
            print(f"{name:10}" + "".join(f"{value:15.2f}" for value in (peak, idle, peak - idle)), flush=True)


def measure_data_check(rows: int) -> None:
    """In a process of its own, with empty caches."""
    with tempfile.TemporaryDirectory() as scratch:
        caches = {"LOOKONCE_CACHE": f"{scratch}/cache", "HF_DATASETS_CACHE": f"{scratch}/datasets"}
        command = [sys.executable, "-m", "scripts.benchmarks.data", scratch, str(rows)]
        subprocess.run(command, env={**os.environ, **caches}, cwd=ROOT, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=WORKLOADS, action="append", help="default: all")
    parser.add_argument("--steps", type=int, default=3, help="steps timed in a run, after one that is not (default: 3)")
    parser.add_argument("--rounds", type=int, default=1, help="runs of each side (default: 1)")
    parser.add_argument("--swift", metavar="PYTHON", help="also run ms-swift, which this Python has")
    parser.add_argument("--compile", action="store_true", help="also run LookOnce with compiled decoding")
    parser.add_argument("--gpu", action="store_true", help="Qwen3-VL-2B's sizes in bf16 on one GPU, without Ray")
    parser.add_argument("--memory", action="store_true", help="measure the sides' memory on CPU instead")
    parser.add_argument("--data", type=int, nargs="+", metavar="ROWS", help="time the data check instead")
    for name, (_, what) in OTHERS.items():
        parser.add_argument(f"--{name}", action="store_true", help=f"{what} instead")
    arguments = parser.parse_args()
    for name, (module, _) in OTHERS.items():
        if getattr(arguments, name):
            options = ["--gpu"] if arguments.gpu and name == "stock" else []
            sys.exit(subprocess.run([sys.executable, "-m", f"scripts.{module}", *options], cwd=ROOT).returncode)
    if arguments.data:
        for rows in arguments.data:
            measure_data_check(rows)
        return
    if min(arguments.steps, arguments.rounds) < 1:
        parser.error("--steps and --rounds must be at least 1")
    if arguments.gpu and (arguments.memory or arguments.swift or arguments.compile):
        parser.error("--memory, --swift and --compile are for CPU")
    if not importlib.util.find_spec("trl"):
        parser.error("TRL is not installed. Run `pip install -r requirements-dev.txt`.")
    sides: dict[str, Side] = {
        "LookOnce": lookonce_command,
        "TRL": partial(peer_command, "benchmarks.trl_run", sys.executable),
    }
    if arguments.compile:
        sides["compiled"] = compiled_command
    if arguments.swift:
        sides["ms-swift"] = partial(peer_command, "benchmarks.swift_run", os.path.abspath(arguments.swift))
    with tempfile.TemporaryDirectory() as folder:
        write_random_checkpoint(Path(folder), "tiny_qwen3vl", GPU_MODEL if arguments.gpu else MODEL)
        print(f"On {Device.of_kind('cuda' if arguments.gpu else 'cpu', None).describe()}")
        for name in arguments.shape or WORKLOADS:
            workload = replace(WORKLOADS[name], on_gpu=arguments.gpu)
            print(f"\n{name}: {workload}")
            if arguments.memory:
                compare_memory(sides, Path(folder), workload, arguments.steps)
            else:
                compare_times(sides, Path(folder), workload, arguments.steps, arguments.rounds)


if __name__ == "__main__":
    main()
