"""Compares asynchronous with synchronous steps, on two resource pools of one rank and one thread each."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from scripts.benchmarks.workloads import MODEL, PHASES, WORKLOADS, lookonce_command, write_data
from workers.models.tiny import write_random_checkpoint

ASYNC = "trainer.v1.trainer_mode=separate_async"
# The synchronous run corrects nothing, so the others pay for whatever their correction costs.
SIDES = {
    "synchronous": [],
    "async, token_is": [ASYNC, "rollout_correction=token_is"],
    "async, bypass": [ASYNC, "rollout_correction=bypass"],
}


def median_seconds(command: list[str], out: Path) -> dict[str, float]:
    """Runs the command, and returns the median seconds of each phase.

    It leaves out the first step, which generates twice, and the last, which generates nothing.
    """
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if run.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{run.stderr}")
    records = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()][1:-1]
    return {phase: median(record.get(f"timing_s/{phase}", 0) for record in records) for phase in PHASES}


def measure(name: str, scratch: Path, model: Path, steps: int) -> None:
    """Prints the table of times for one workload."""
    workload, data = WORKLOADS[name], scratch / f"{name}.parquet"
    write_data(data, workload, steps)
    print(f"\n{name}: {workload}")
    print(f"{'':16}" + "".join(f"{column:>15}" for column in (*PHASES, "speed-up")))
    step_seconds = []
    for number, (side, settings) in enumerate(SIDES.items()):
        out = scratch / f"{name}-{number}"
        command = [*lookonce_command(model, data, out, workload, steps), "actor_rollout_ref.hybrid_engine=false"]
        seconds = median_seconds([*command, *settings], out)
        step_seconds.append(seconds["step"])
        cells = (*seconds.values(), step_seconds[0] / seconds["step"])
        print(f"{side:16}" + "".join(f"{value:15.2f}" for value in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=WORKLOADS, action="append", help="default: all")
    parser.add_argument("--steps", type=int, default=5, help="steps timed, between two that are not (default: 5)")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        write_random_checkpoint(model, "tiny_qwen3vl", MODEL)
        print(f"Median seconds over {arguments.steps} steps")
        for name in arguments.shape or WORKLOADS:
            measure(name, Path(scratch), model, arguments.steps + 2)
