"""Compares LookOnce's step time and peak memory with TRL's and ms-swift's, on the same job."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import psutil

from scripts.benchmarks.workloads import (
    GPU_MODEL,
    KL_COEFFICIENT,
    MODEL,
    PHASES,
    PROMPTS_PER_STEP,
    REAL_WORKLOADS,
    WORKLOADS,
    Workload,
    lookonce_command,
    write_data,
    write_real_checkpoint,
)
from workers.device import Device
from workers.models.tiny import Shape, write_random_checkpoint

ROOT = Path(__file__).parents[2]
IDLE = Workload(image_side=64, n=2, response_length=1, frozen_tower=True)

Record = dict[str, float]
# One side of the comparison. Given the model, data, output folder, workload and steps, it returns the command to run.
Side = Callable[[Path, Path, Path, Workload, int], list[str]]


def peer_command(
    module: str, python: str, model: Path, data: Path, out: Path, workload: Workload, steps: int
) -> list[str]:
    """Returns the command that trains a peer on the workload. `module` is its runner in this package."""
    settings = {**vars(workload), "prompts": PROMPTS_PER_STEP, "kl_coefficient": KL_COEFFICIENT, "steps": steps}
    settings |= {"model": str(model), "data": str(data), "out": str(out)}
    return [python, "-m", f"scripts.benchmarks.{module}", json.dumps(settings)]


def run(side: Side, model: Path, workload: Workload, steps: int, watch_memory: bool) -> tuple[list[Record], float]:
    """Runs one side, and returns each step's metrics and the peak GiB of its process tree (0 unless `watch_memory`).

    Memory is the proportional set size, which counts shared pages once.
    """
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
    """Prints each side's median seconds by phase, without each run's first step.

    The sides alternate, since a machine's speed drifts. Memory is not watched, since reading it slows a process.
    """
    records: dict[str, list[Record]] = {name: [] for name in sides}
    for name in list(sides) * rounds:
        records[name] += run(sides[name], model, workload, steps + 1, watch_memory=False)[0][1:]
    print(f"{'':10}" + "".join(f"{column:>15}" for column in (*PHASES, "ratio")))
    ours = median(record["timing_s/step"] for record in records["LookOnce"])
    for name, side_records in records.items():
        seconds = [median(record.get(f"timing_s/{phase}", 0) for record in side_records) for phase in PHASES]
        print(f"{name:10}" + "".join(f"{value:15.2f}" for value in (*seconds, seconds[-1] / ours)), flush=True)
        if workload.on_gpu:
            print(f"{'':10}peak {max(record['actor/perf/max_memory_allocated_gb'] for record in side_records):.1f} GiB")


def compare_memory(sides: dict[str, Side], model: Path, workload: Workload, steps: int) -> None:
    """Prints each side's peak memory, beside its idle memory: the peak of the same program on a minimal job."""
    print(f"{'':10}" + "".join(f"{column:>15}" for column in ("peak GiB", "idle", "above idle")))
    with tempfile.TemporaryDirectory() as smallest:
        write_random_checkpoint(Path(smallest), "tiny_qwen3vl", Shape())
        for name, side in sides.items():
            peak = run(side, model, workload, steps + 1, watch_memory=True)[1]
            idle = run(side, Path(smallest), IDLE, steps + 1, watch_memory=True)[1]
            print(f"{name:10}" + "".join(f"{value:15.2f}" for value in (peak, idle, peak - idle)), flush=True)


def compare(names: list[str], steps: int, rounds: int, *, on_gpu: bool, memory: bool, swift_python: str | None) -> None:
    """Prints a table of times, or of memory, for each named workload. ms-swift runs only if its Python is given."""
    sides: dict[str, Side] = {"LookOnce": lookonce_command, "TRL": partial(peer_command, "trl_run", sys.executable)}
    if swift_python:
        sides["ms-swift"] = partial(peer_command, "swift_run", os.path.abspath(swift_python))
    print(f"On {Device.of_kind('cuda' if on_gpu else 'cpu', None).describe()}")
    with tempfile.TemporaryDirectory() as folder:
        random_model = Path(folder, "random")
        if WORKLOADS.keys() & names:
            write_random_checkpoint(random_model, "tiny_qwen3vl", GPU_MODEL if on_gpu else MODEL)
        for name in names:
            workload = replace((WORKLOADS | REAL_WORKLOADS)[name], on_gpu=on_gpu)
            print(f"\n{name}: {workload}")
            model, own_sides = random_model, sides
            if name in REAL_WORKLOADS:  # ms-swift's runner is written for Qwen3-VL.
                model, own_sides = Path(folder, "real"), {side: sides[side] for side in ("LookOnce", "TRL")}
                write_real_checkpoint(model)
            if memory:
                compare_memory(own_sides, model, workload, steps)
            else:
                compare_times(own_sides, model, workload, steps, rounds)
