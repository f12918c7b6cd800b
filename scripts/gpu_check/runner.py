"""Runs each stage in a process of its own, under a time limit, and appends its result to a file as soon as it ends."""

import contextlib
import faulthandler
import importlib.util
import json
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

Figures = dict[str, Any]
# After its limit, a stage's process prints its stack and exits. If it cannot, it is killed this much later.
GRACE_S = 5
POLL_S = 0.05


class Skip(Exception):
    """The stage cannot run on this machine. The message says why."""


@dataclass(frozen=True)
class Stage:
    """One check or measurement, which runs in a process of its own."""

    name: str
    work: Callable[[], Iterable[Figures]]  # It yields figures as it measures them, and raises to fail.
    limit_s: float
    packages: tuple[str, ...] = ()  # Without one of these, the stage is skipped.
    alone: bool = True  # If false, it may run at the same time as other such stages.


@dataclass
class Result:
    stage: str
    status: str  # passed, failed or skipped
    reason: str = ""
    seconds: float = 0
    figures: Figures = field(default_factory=dict)


class Runner:
    """Runs stages, and writes their results and logs to the output folder."""

    def __init__(self, out: Path, scratch: Path, on_result: Callable[[Result], None]) -> None:
        """Replaces the results and logs of an earlier run in `out`."""
        self.file, self.logs = out / "results.jsonl", out / "logs"
        self.scratch = scratch
        self.on_result = on_result
        self.results: list[Result] = []
        self.logs.mkdir(parents=True, exist_ok=True)
        self.file.write_text("")

    def run(self, stages: Sequence[Stage], start_method: str, at_once: int = 1) -> None:
        """Starts the stages in order, with up to `at_once` running."""
        waiting = list(stages)
        running: list[StageProcess] = []
        try:
            while waiting or running:
                for process in [process for process in running if process.is_over()]:
                    running.remove(process)
                    self.record(process.finish())
                if not waiting or not _may_start(waiting[0], [process.stage for process in running], at_once):
                    time.sleep(POLL_S)
                    continue
                stage = waiting.pop(0)
                if missing := [name for name in stage.packages if not importlib.util.find_spec(name)]:
                    self.record(Result(stage.name, "skipped", f"Not installed: {', '.join(missing)}."))
                else:
                    running.append(StageProcess(stage, start_method, self.log_of(stage.name), self.scratch))
        finally:
            for process in running:
                self.record(process.finish(interrupted=True))

    def record(self, result: Result) -> None:
        self.results.append(result)
        with self.file.open("a") as file:
            print(json.dumps(asdict(result)), file=file)
        self.on_result(result)

    def log_of(self, name: str) -> Path:
        return self.logs / f"{name}.log"


def _may_start(stage: Stage, running: list[Stage], at_once: int) -> bool:
    return not running or (len(running) < at_once and not any(other.alone for other in (stage, *running)))


class StageProcess:
    """The process that runs one stage."""

    def __init__(self, stage: Stage, start_method: str, log: Path, scratch: Path) -> None:
        self.stage = stage
        # A file, unlike a pipe, needs no reader while the stage runs.
        self.messages = scratch / f"{stage.name}.messages.jsonl"
        self.messages.write_text("")
        context: Any = multiprocessing.get_context(start_method)
        self.process = context.Process(target=_run_stage, args=(stage, log, self.messages))
        self.process.start()
        self.started = time.monotonic()

    def is_over(self) -> bool:
        return not self.process.is_alive() or time.monotonic() - self.started > self.stage.limit_s + GRACE_S

    def finish(self, interrupted: bool = False) -> Result:
        """Kills what is left of the stage's processes, and reads what it reported."""
        seconds, code = time.monotonic() - self.started, self.process.exitcode
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()  # It may not have made its group yet.
        self.process.join(GRACE_S)
        if interrupted:
            reason = "The check was interrupted."
        elif seconds >= self.stage.limit_s:
            reason = f"It was stopped at its limit of {self.stage.limit_s:g} s. Its log ends with the stack."
        elif code < 0:
            reason = f"Its process was killed by signal {-code} ({signal.strsignal(-code)})."
        else:
            reason = f"Its process exited with status {code} before the stage ended."
        result = Result(self.stage.name, "failed", reason, round(seconds, 1))
        for line in self.messages.read_text().split("\n")[:-1]:  # A kill may have cut the last one short.
            message = json.loads(line)
            result.figures |= message.get("figures", {})
            result.status, result.reason = message.get("outcome", (result.status, result.reason))
        return result


def _run_stage(stage: Stage, log: Path, messages: Path) -> None:
    """Runs a stage in its own process, with output going to `log`, and its figures and status to `messages`."""
    os.setsid()
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable()
    faulthandler.dump_traceback_later(stage.limit_s + 2 * POLL_S, exit=True)

    def send(**message: object) -> None:
        with messages.open("a") as file:
            print(json.dumps(message), file=file)

    try:
        for figures in stage.work():
            send(figures={name: _rounded(value) for name, value in figures.items()})
        send(outcome=("passed", ""))
    except Skip as skip:
        send(outcome=("skipped", str(skip)))
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        first, *rest = f"{type(error).__name__}: {error}".strip().splitlines()
        # A worker's error quotes its traceback, whose last unindented lines have the cause.
        cause = [line for line in rest if not line.startswith(" ")][-2:] if "Traceback" in str(error) else rest
        send(outcome=("failed", " ".join(filter(None, map(str.strip, (first, *cause))))))
    sys.stdout.flush()
    os._exit(0)  # A normal exit waits for threads and process groups, which a failure may have left stuck.


def _rounded(value: object) -> object:
    """Rounds a float to four significant digits. JSON has no NaN or infinity, so those become text."""
    if not isinstance(value, float):
        return value
    return float(f"{value:.4g}") if abs(value) < float("inf") else str(value)
