"""Inspects and kills the worker processes of one node from outside, so it works even when they are frozen."""

import contextlib
import fcntl
import os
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

from workers import own_packages
from workers.liveness import leftovers
from workers.liveness.heartbeat import COUNTERS_BYTES, HEARTBEAT_VARIABLE, STACK_SIGNAL, WORKER, heartbeat_folder

ANSWER_TIMEOUT_S, END_TIMEOUT_S = 3, 5


@dataclass(frozen=True)
class ProcessStatus:
    """What the heartbeat files show about one worker process, or one child of a worker."""

    pool: str
    rank: int
    kind: str  # `WORKER`, or the kind of child, such as "sandbox".
    host: str
    pid: int
    state: Literal["running", "stopped", "dead"]
    ticks: int  # The units of work that `progress.tick` has counted.
    finished_calls: int
    stacks: str = ""  # The stacks of all threads, the main one last. Only `examine` fills this and `collective`.
    collective: str = ""


def read(session_id: str) -> list[ProcessStatus]:
    """Returns the status of each of the session's processes on this node, without stacks."""
    return list(_read_statuses(heartbeat_folder(session_id)))


def examine(session_id: str, state: str) -> list[ProcessStatus]:
    """Returns the status of each process that is in `state`, with its stacks and last collective.

    A stopped process is woken, since it cannot write its stack otherwise.
    """
    folder = heartbeat_folder(session_id)
    asked = [status for status in _read_statuses(folder) if status.state == state]
    pids = {status.pid for status in asked}
    for pid in pids:
        with contextlib.suppress(OSError):
            (folder / f"{pid}.time").write_text(str(time.time_ns()))
            (folder / f"{pid}.time").rename(folder / f"{pid}.request")
            os.kill(pid, STACK_SIGNAL)
            os.kill(pid, signal.SIGCONT)

    def read_answer(pid: int, kind: str) -> str:
        file = folder / f"{pid}.{kind}"
        return file.read_text(errors="replace") if file.exists() else ""

    _wait_until(
        lambda: all(read_answer(pid, "stack") and read_answer(pid, "collective") for pid in pids), ANSWER_TIMEOUT_S
    )
    return [
        replace(status, stacks=read_answer(status.pid, "stack"), collective=read_answer(status.pid, "collective"))
        for status in asked
    ]


def end(session_id: str, grace_s: float = 0) -> None:
    """Kills the session's processes on this node and their children, and waits until their devices are free.

    They first get `grace_s` to exit. The calling process is spared: under the inline executor it is one of them.
    """
    folder = heartbeat_folder(session_id)

    def living_pids() -> set[int]:
        return {status.pid for status in _read_statuses(folder) if status.state != "dead"} - {os.getpid()}

    to_kill = list(_orphans(folder))
    for pid in living_pids():
        with contextlib.suppress(psutil.Error):
            to_kill += [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    _wait_until(lambda: not living_pids(), grace_s)
    for process in to_kill:
        with contextlib.suppress(psutil.Error):
            process.kill()
    _wait_until(lambda: not living_pids(), END_TIMEOUT_S)
    leftovers.remove(session_id)


def start_guard(session_id: str) -> subprocess.Popen[bytes]:
    """Starts a guard process that calls `end` when this process ends, for whatever reason.

    A frozen worker would not notice that by itself.
    """
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [*own_packages.module_command(__name__), session_id]
    guard = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, process_group=0)
    guard.wait()
    return guard


def _read_statuses(folder: Path) -> Iterator[ProcessStatus]:
    for file in sorted(folder.glob("*.heartbeat")):
        pool, rank, kind, pid = file.stem.split(".")
        with contextlib.suppress(FileNotFoundError), file.open("rb") as opened:
            counts = struct.unpack("QQ", opened.read(COUNTERS_BYTES))
            yield ProcessStatus(
                pool, int(rank), kind, os.uname().nodename, int(pid), _state(int(pid), opened.fileno()), *counts
            )


def _orphans(folder: Path) -> Iterator[psutil.Process]:
    """Yields the processes that a dead sandbox or engine left behind.

    They are recognised by its process group and its environment, which they still have.
    """
    groups = {status.pid for status in _read_statuses(folder) if status.kind != WORKER and status.state == "dead"}
    for process in psutil.process_iter() if groups else ():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(process.pid) in groups and process.environ().get(HEARTBEAT_VARIABLE, "").endswith(
                str(folder)
            ):
                yield process


def _state(pid: int, descriptor: int) -> Literal["running", "stopped", "dead"]:
    """Returns a process's state. It is dead if it does not hold the lock on its heartbeat file."""
    if pid == os.getpid():  # A process's own lock would not block it, so it would look dead.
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
