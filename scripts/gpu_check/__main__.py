"""Checks LookOnce's results and measures its speed on this machine's GPU. docs/gpu-check.md lists the stages."""

import argparse
import fnmatch
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import textwrap
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from scripts.gpu_check import bundle
from scripts.gpu_check.runner import Result, Runner, Stage
from scripts.gpu_check.stages import PRELOADED, all_stages

MAX_STAGES_AT_ONCE = 8


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="scripts/gpu_check.sh", description=__doc__)
    add = parser.add_argument
    add("--cpu", action="store_true", help="rehearse the stages on the CPU, at a tiny size")
    add("--out", type=Path, default="gpu_check_results", metavar="DIR", help="default: %(default)s")
    add("--stages", nargs="+", default=["*"], metavar="NAME", help="run only these; a name may be a pattern: 'tiny_*'")
    add("--list", action="store_true", help="print the stages and their time limits, and run none")
    add("--limit-factor", type=float, default=1, metavar="X", help="multiply each time limit, for a slower machine")
    add("--pack", type=Path, metavar="FILE", help="write a .tar.gz that runs without a network, and run no stage")
    return parser


def choose(stages: list[Stage], patterns: list[str]) -> list[Stage]:
    """Returns the stages that match any pattern, and always the first stage, since the others depend on it."""
    names, chosen = [stage.name for stage in stages], {stages[0].name}
    for pattern in patterns:
        if not (matches := fnmatch.filter(names, pattern)):
            raise ValueError(f"no stage matches {pattern!r}. The stages are {', '.join(names)}")
        chosen.update(matches)
    return [stage for stage in stages if stage.name in chosen]


def prepare_environment(on_gpu: bool, scratch: Path) -> None:
    """Sets the import path and environment variables that the stages' processes and their children inherit."""
    if bundle.PACKAGES.is_dir():
        sys.path.append(str(bundle.PACKAGES))  # They come last, so the machine's own packages win.
    if not on_gpu:
        sys.path.insert(0, str(bundle.ROOT / "tests/cpu_shims"))  # With these, Megatron and the engines run on a CPU.
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # vLLM takes an empty list to mean that GPUs will come later.
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        PYTHONPATH=os.pathsep.join(sys.path),
        PYTHONUNBUFFERED="1",
        PYTHONWARNINGS="ignore:resource_tracker",  # The tracker warns of the locks that stages leave behind.
        OMP_NUM_THREADS="1",
        # Otherwise an import that asks whether there is a GPU starts CUDA, and forked processes cannot use it.
        PYTORCH_NVML_BASED_CUDA_CHECK="1",
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_DATASETS_CACHE=str(scratch / "datasets"),
        LOOKONCE_CACHE=str(scratch / "cache"),
    )


def show(result: Result) -> None:
    print(f"{result.status:8}{result.stage:22}{result.seconds:6.1f} s")
    figures = ", ".join(f"{name}={value}" for name, value in result.figures.items())
    for text in filter(None, (result.reason, figures)):
        print(textwrap.fill(text, 120, initial_indent=" " * 8, subsequent_indent=" " * 8, max_lines=12))
    sys.stdout.flush()


def run(runner: Runner, stages: list[Stage]) -> None:
    """Runs the first stage alone, and the others only if it passes."""
    first, *rest = stages
    runner.run([first], "spawn")
    if runner.results[0].status != "passed":
        runner.on_result = lambda result: None  # The cause stays on the screen.
        for stage in rest:
            runner.record(Result(stage.name, "skipped", f"The stage {first.name} failed."))
        return
    # The others are forked from one process that has done the imports, which the first has shown to work.
    multiprocessing.set_forkserver_preload(list(PRELOADED))
    runner.run(rest, "forkserver", at_once=min(len(os.sched_getaffinity(0)) // 2, MAX_STAGES_AT_ONCE))


def summarize(runner: Runner, seconds: float) -> None:
    counts = Counter(result.status for result in runner.results)
    print(f"\n{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped in {seconds:.0f} s.")
    for result in runner.results:
        if result.status == "failed":
            print(f"Failed: {result.stage}. See {runner.log_of(result.stage)}")
    print(f"The results are in {runner.file}")


def main(words: list[str]) -> int:
    parser = make_parser()
    arguments = parser.parse_args(words)
    if not 0 < arguments.limit_factor < math.inf:
        parser.error("--limit-factor must be above 0")
    if arguments.pack:
        try:
            size = bundle.pack(arguments.pack)
        except (OSError, bundle.PackError) as error:
            parser.error(f"cannot pack {arguments.pack}: {error}")
        print(f"Wrote {arguments.pack}, {size / 1e6:.1f} MB. Unpack it, and run {bundle.FOLDER}/scripts/gpu_check.sh")
        return 0
    with tempfile.TemporaryDirectory(prefix="lookonce-check-", ignore_cleanup_errors=True) as folder:
        on_gpu, scratch = not arguments.cpu, Path(folder)
        try:
            stages = choose(all_stages(on_gpu, scratch), arguments.stages)
        except ValueError as error:
            parser.error(str(error))
        stages = [replace(stage, limit_s=stage.limit_s * arguments.limit_factor) for stage in stages]
        if arguments.list:
            print(*(f"{stage.name:22}{stage.limit_s:6g} s" for stage in stages), sep="\n")
            return 0
        try:
            runner = Runner(arguments.out.absolute(), scratch, show)
        except OSError as error:
            parser.error(f"cannot write to --out {arguments.out}: {error.strerror}")
        if not on_gpu:
            print("This is a rehearsal on the CPU, at a tiny size. Its figures say nothing about a GPU.")
        prepare_environment(on_gpu, scratch)
        started = time.monotonic()
        try:
            run(runner, stages)
        finally:
            summarize(runner, time.monotonic() - started)
    return int(any(result.status == "failed" for result in runner.results))


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # A signal that nohup ignores stays ignored.
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    sys.exit(main(sys.argv[1:]))
