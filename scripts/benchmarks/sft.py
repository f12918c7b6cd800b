"""Times `algorithm=sft` and TRL's SFTTrainer on the same rows, model and optimizer, each in one process on the CPU."""

import argparse
import contextlib
import io
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import transformers
from PIL import Image

from scripts.benchmarks.workloads import MODEL, QUESTION
from workers.models.tiny import Shape, write_random_checkpoint

ROOT = Path(__file__).parents[2]
ROWS_PER_STEP, RATE = 8, 1e-5


@dataclass(frozen=True)
class Workload:
    """Rows of one image and one reply. All have the same length, so TRL computes no padding."""

    image_side: int
    reply_length: int
    rows_per_prompt: int


WORKLOADS = {
    "image-heavy": Workload(image_side=384, reply_length=32, rows_per_prompt=1),
    "long-answer": Workload(image_side=128, reply_length=256, rows_per_prompt=1),
    "four-replies": Workload(image_side=384, reply_length=32, rows_per_prompt=4),
}


def write_rows(folder: Path, workload: Workload, steps: int) -> None:
    """Writes `rows.jsonl` in the prompt-completion form that both sides read. Each prompt has new noise."""
    folder.mkdir()
    random, shape = np.random.default_rng(0), (workload.image_side, workload.image_side, 3)
    with (folder / "rows.jsonl").open("w") as file:
        for row in range(steps * ROWS_PER_STEP):
            if not (image := folder / f"{row // workload.rows_per_prompt}.png").exists():
                Image.fromarray(random.integers(0, 256, shape, dtype=np.uint8)).save(image)
            reply = "".join(random.choice(list("abcdefgh"), workload.reply_length))
            prompt, completion = [{"role": "user", "content": QUESTION}], [{"role": "assistant", "content": reply}]
            print(json.dumps({"prompt": prompt, "completion": completion, "images": [str(image)]}), file=file)


def run_lookonce(model: Path, folder: Path, steps: int) -> list[tuple[float, float]]:
    """Returns each step's seconds and loss."""
    from trainer.main_ppo import main

    settings = {
        "algorithm": "sft",
        "device": "cpu",
        "trainer.executor": "inline",
        "trainer.total_training_steps": steps,
        "trainer.default_local_dir": folder / "lookonce",
        "data.train_files": folder / "rows.jsonl",
        "data.train_batch_size": ROWS_PER_STEP,
        "data.shuffle": False,
        "actor_rollout_ref.model.path": model,
        "actor_rollout_ref.model.enable_gradient_checkpointing": False,
        "actor_rollout_ref.actor.optim.lr": RATE,
    }
    if status := main([f"{key}={value}" for key, value in settings.items()]):
        sys.exit(status)
    records = map(json.loads, (folder / "lookonce" / "metrics.jsonl").read_text().splitlines())
    return [(record["timing_s/step"], record["train/loss"]) for record in records]


def run_trl(model: Path, folder: Path, steps: int) -> list[tuple[float, float]]:
    """Returns each step's seconds and loss. A step lasts from the end of the one before, so it includes its data."""
    import datasets
    import torch
    import trl

    ends, losses = [time.perf_counter()], []

    class Timer(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                ends.append(time.perf_counter())
                losses.append(float(logs["loss"]))

    rows = datasets.Dataset.from_list(list(map(json.loads, (folder / "rows.jsonl").read_text().splitlines())))
    config = trl.SFTConfig(
        output_dir=str(folder / "trl"),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=ROWS_PER_STEP,
        learning_rate=RATE,
        max_length=None,
        max_steps=steps,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    weights = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    rows = rows.cast_column("images", datasets.List(datasets.Image()))
    trl.SFTTrainer(model=weights, args=config, train_dataset=rows, callbacks=[Timer()]).train()
    return [(end - start, loss) for (start, end), loss in zip(itertools.pairwise(ends), losses, strict=True)]


SIDES = {"LookOnce": run_lookonce, "TRL": run_trl}


def run_side(side: str, scratch: Path, steps: int) -> None:
    """Trains on every workload in `scratch`, and prints the results as JSON."""
    with contextlib.redirect_stdout(io.StringIO()):
        results = {name: SIDES[side](scratch / "model", scratch / name, steps) for name in WORKLOADS}
    print(json.dumps(results))


def compare(steps: int, is_tiny: bool) -> None:
    """Prints the median seconds of a step, without each run's first, and the first step's loss."""
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        write_random_checkpoint(Path(scratch, "model"), "tiny_qwen3vl", Shape(layers=2) if is_tiny else MODEL)
        for name, workload in WORKLOADS.items():
            write_rows(Path(scratch, name), Workload(64, 8, workload.rows_per_prompt) if is_tiny else workload, steps)
        offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "LOOKONCE_CACHE": f"{scratch}/cache"}
        for side in SIDES:
            command = [sys.executable, "-m", __spec__.name, "--steps", str(steps - 1), "--side", side, scratch]
            process = subprocess.run(command, env=os.environ | offline, cwd=ROOT, capture_output=True, text=True)
            if process.returncode:
                sys.exit(f"{side} failed:\n{process.stderr}")
            results[side] = json.loads(process.stdout.splitlines()[-1])
    print(
        f"{'':14}" + "".join(f"{title:>15}" for title in ("LookOnce s", "TRL s", "ratio", "LookOnce loss", "TRL loss"))
    )
    for name in WORKLOADS:
        ours, theirs = (median(seconds for seconds, _ in results[side][name][1:]) for side in SIDES)
        cells = ours, theirs, theirs / ours, *(results[side][name][0][1] for side in SIDES)
        print(f"{name:14}" + "".join(f"{cell:15.3f}" for cell in cells))
    print("TRL's loss also counts the line break after each reply.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="steps timed, after one that is not (default: 3)")
    parser.add_argument("--tiny", action="store_true", help="only check that both sides run")
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if arguments.side:
        run_side(arguments.side[0], Path(arguments.side[1]), arguments.steps + 1)
    else:
        compare(arguments.steps + 1, arguments.tiny)


if __name__ == "__main__":
    main()
