"""Shields a Ray cluster that we start from the driver's signals, and still ends it when the driver ends."""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Iterator

import psutil

_is_isolating = threading.Event()
if sys.platform == "linux":  # Elsewhere, Ray needs the driver's process group to end its processes with the driver.
    os.register_at_fork(after_in_child=lambda: os.setpgid(0, 0) if _is_isolating.is_set() else None)


@contextlib.contextmanager
def children_in_own_groups() -> Iterator[None]:
    """Puts each process that is forked within the context in a process group of its own.

    Without this, SIGTERM to the driver's process group would end Ray before anything is saved. Ray has no setting for
    it.
    """
    _is_isolating.set()
    try:
        yield
    finally:
        _is_isolating.clear()


def guard_raylet(stack: contextlib.ExitStack) -> None:
    """Starts a guard that kills the raylet's process group when `stack` closes or this process ends.

    Without it, the raylet's agents would outlive a killed driver by a minute.
    """
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            if child.name() == "raylet" and os.getpgid(child.pid) == child.pid:
                command = ["sh", "-c", "read -r _; kill -s KILL 0"]
                stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, process_group=child.pid))
