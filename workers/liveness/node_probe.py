"""Looks at the worker processes of one node from outside, and ends them. None of this needs their help."""

import contextlib
import fcntl
import os
import shutil
import signal
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import psutil

from workers.liveness.heartbeat import SIZE, STACK_SIGNAL, VARIABLE, WORKER, folder_of

ANSWER_TIMEOUT_S, END_TIMEOUT_S = 3, 5


@dataclass(frozen=True)
class ProcessStatus:
    pool: str
    rank: int
    kind: str
    host: str
    pid: int
    state: Literal["running", "stopped", "dead"]
    ticks: int
    answers: int
    stacks: str = ""  # Of all threads, the main one last.
    collective: str = ""


def read(watch: str) -> list[ProcessStatus]:
    return list(_readings(folder_of(watch)))


def examine(watch: str, state: str) -> list[ProcessStatus]:
    """The processes in that state, with their stacks. One that is stopped must be woken to give its own."""
    folder = folder_of(watch)
    asked = [reading for reading in _readings(folder) if reading.state == state]
    pids = {reading.pid for reading in asked}
    for pid in pids:
        with contextlib.suppress(OSError):
            (folder / f"{pid}.time").write_text(str(time.time_ns()))
            (folder / f"{pid}.time").rename(folder / f"{pid}.question")
            os.kill(pid, STACK_SIGNAL)
            os.kill(pid, signal.SIGCONT)

    def answer(pid: int, kind: str) -> str:
        file = folder / f"{pid}.{kind}"
        return file.read_text(errors="replace") if file.exists() else ""

    _wait_until(lambda: all(answer(pid, "stack") and answer(pid, "collective") for pid in pids), ANSWER_TIMEOUT_S)
    return [replace(own, stacks=answer(own.pid, "stack"), collective=answer(own.pid, "collective")) for own in asked]


def end(watch: str, grace_s: float = 0) -> None:
    """Kills them and their children, and waits until their devices are free. Inline, the caller is one of them."""
    folder = folder_of(watch)

    def alive() -> set[int]:
        return {own.pid for own in _readings(folder) if own.state != "dead"} - {os.getpid()}

    doomed = list(_orphans(folder))
    for pid in alive():
        with contextlib.suppress(psutil.Error):
            doomed += [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    _wait_until(lambda: not alive(), grace_s)
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            process.kill()
    _wait_until(lambda: not alive(), END_TIMEOUT_S)
    shutil.rmtree(folder, ignore_errors=True)


def start_guard(watch: str) -> subprocess.Popen[bytes]:
    """It calls `end` when this process ends, however that comes: a frozen worker would not notice."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    words = [sys.executable, "-m", __name__, watch]
    guard = subprocess.Popen(words, stdin=subprocess.PIPE, env=environment, process_group=0)
    guard.wait()
    return guard


def _readings(folder: Path) -> Iterator[ProcessStatus]:
    for file in sorted(folder.glob("*.pulse")):
        pool, rank, kind, pid = file.stem.split(".")
        with contextlib.suppress(FileNotFoundError), file.open("rb") as opened:
            counts = struct.unpack("QQ", opened.read(SIZE))
            yield ProcessStatus(
                pool, int(rank), kind, os.uname().nodename, int(pid), _state(int(pid), opened.fileno()), *counts
            )


def _orphans(folder: Path) -> Iterator[psutil.Process]:
    """What a dead sandbox or engine has started is still in its process group, and has its environment."""
    groups = {own.pid for own in _readings(folder) if own.kind != WORKER and own.state == "dead"}
    for process in psutil.process_iter() if groups else ():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(process.pid) in groups and process.environ().get(VARIABLE, "").endswith(str(folder)):
                yield process


def _state(pid: int, descriptor: int) -> Literal["running", "stopped", "dead"]:
    if pid == os.getpid():  # A process's own lock would not stand in its way.
        return "running"
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        with contextlib.suppress(psutil.NoSuchProcess):
            return "stopped" if psutil.Process(pid).status() == psutil.STATUS_STOPPED else "running"
    return "dead"


def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


# Ray kills the children of a worker that ends, so the guard is a grandchild whose parent has left.
if __name__ == "__main__" and not os.fork():
    sys.stdin.buffer.read()
    end(sys.argv[1])
