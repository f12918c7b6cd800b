"""Measures seconds per step, by phase, and peak memory, beside TRL and ms-swift. docs/performance.md has the method."""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

# When this runs as a file, Python finds modules in scripts/ and not in the repository's root.
if not __package__:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scripts.benchmarks import peers
from scripts.benchmarks.workloads import REAL_WORKLOADS, WORKLOADS

ROOT = Path(__file__).parents[1]
# Each name is both an option and the module of scripts/benchmarks that the option runs.
STUDIES = {
    "stock": "run beside stock Transformers: at n=1, or with --gpu on published architectures",
    "share_prefix": "time the update of Qwen3.5 and Qwen3-VL with and without a shared prompt",
    "episodes": "time 64 episodes of three turns, whose tools take from 0.1 to 2 s",
    "partial_rollouts": "count the tokens trained a second with and without partial rollouts",
    "sft": "time supervised fine-tuning beside TRL's SFTTrainer",
    "scale": "measure the driver's share of a step, and ten times the prompts",
    "driver": "measure the driver's time and memory per token, with stub ranks",
    "judge": "time the judge on 512 responses, against a server that takes 0.5 s a call",
    "generate": "measure the memory of trainer.generate on ten times the rows",
    "sharding": "measure memory per rank on 1 and 4 ranks",
    "weight_sync": "measure the CPU time of a weight sync to vLLM, with 48 layers of 128 tiny experts",
    "checksums": "time a save with and without checksums",
    "graders": "compare the built-in graders with verl's and ms-swift's",
    "plan": "compare the plan's memory estimate with four runs",
}


def run_study(name: str, *arguments: str, variables: dict[str, str] | None = None) -> int:
    """Runs a module of scripts/benchmarks in a new process, and returns its exit status."""
    command = [sys.executable, "-m", f"scripts.benchmarks.{name}", *arguments]
    return subprocess.run(command, env={**os.environ, **(variables or {})}, cwd=ROOT).returncode


def time_data_check(rows: int) -> None:
    """Runs the benchmark of the data check with empty caches, and exits if it fails."""
    with tempfile.TemporaryDirectory() as scratch:
        caches = {"LOOKONCE_CACHE": f"{scratch}/cache", "HF_DATASETS_CACHE": f"{scratch}/datasets"}
        if status := run_study("data", scratch, str(rows), variables=caches):
            sys.exit(status)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shape",
        choices=WORKLOADS | REAL_WORKLOADS,
        action="append",
        help="default: all; with --gpu, the random model's",
    )
    parser.add_argument("--steps", type=int, default=3, help="steps timed in a run, after one that is not (default: 3)")
    parser.add_argument("--rounds", type=int, default=1, help="runs of each side (default: 1)")
    parser.add_argument("--swift", metavar="PYTHON", help="also run ms-swift, which this Python has")
    parser.add_argument("--compile", action="store_true", help="has no effect")
    parser.add_argument("--gpu", action="store_true", help="Qwen3-VL-2B's sizes in bf16 on one GPU, without Ray")
    parser.add_argument("--memory", action="store_true", help="measure the sides' memory on CPU instead")
    parser.add_argument("--data", type=int, nargs="+", metavar="ROWS", help="time the data check instead")
    studies = parser.add_argument_group("studies that run instead of the comparison")
    for name, description in STUDIES.items():
        studies.add_argument(f"--{name.replace('_', '-')}", action="store_true", help=description)
    return parser


def main() -> None:
    parser = make_parser()
    arguments = parser.parse_args()
    if arguments.compile:
        print("--compile has no effect: decoding is never compiled.", file=sys.stderr)
    for name in STUDIES:
        if getattr(arguments, name):
            options = ["--gpu"] if arguments.gpu and name == "stock" else []
            sys.exit(run_study(name, *options))
    if arguments.data:
        for rows in arguments.data:
            time_data_check(rows)
        return
    if min(arguments.steps, arguments.rounds) < 1:
        parser.error("--steps and --rounds must be at least 1")
    if arguments.gpu and (arguments.memory or arguments.swift):
        parser.error("--memory and --swift are for CPU")
    if not importlib.util.find_spec("trl"):
        parser.error("TRL is not installed. Run `pip install -r requirements-dev.txt`.")
    peers.compare(
        arguments.shape or list(WORKLOADS if arguments.gpu else WORKLOADS | REAL_WORKLOADS),
        arguments.steps,
        arguments.rounds,
        on_gpu=arguments.gpu,
        memory=arguments.memory,
        swift_python=arguments.swift,
    )


if __name__ == "__main__":
    main()
