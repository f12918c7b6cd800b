"""The processes of a Ray cluster that we start: deaf to signals that are meant for the driver, yet ending with it."""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Iterator

import psutil

_is_on = threading.Event()
if sys.platform == "linux":  # Elsewhere, it is through the driver's group that Ray ends them when the driver dies.
    os.register_at_fork(after_in_child=lambda: os.setpgid(0, 0) if _is_on.is_set() else None)


@contextlib.contextmanager
def children_in_own_groups() -> Iterator[None]:
    """SIGTERM to the driver's process group would end Ray before anything is saved. Ray has no setting for this."""
    _is_on.set()
    try:
        yield
    finally:
        _is_on.clear()


def guard_raylet(stack: contextlib.ExitStack) -> None:
    """Kills its group when the stack or this process ends. Its agents would outlive a killed driver by a minute."""
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            if child.name() == "raylet" and os.getpgid(child.pid) == child.pid:
                words = ["sh", "-c", "read -r _; kill -s KILL 0"]
                stack.enter_context(subprocess.Popen(words, stdin=subprocess.PIPE, process_group=child.pid))
