"""Starts and ends the child processes that run users' code: rewards, tools and environments."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe

from workers.liveness.heartbeat import environment_for_child, forget_child, start_child_heartbeat
from workers.output import ignore_broken_pipes
from workers.own_packages import module_command
from workers.visible_devices import NO_DEVICES

_PR_SET_PDEATHSIG = 1
_EXIT_WAIT_S = 5


class ChildProcess:
    """Runs one of LookOnce's modules in a process group of its own. The module calls `connect_to_parent`.

    The child dies with the thread that started it.
    """

    def __init__(self, module: str, sees_devices: bool = False) -> None:
        self.connection, child_end = Pipe()
        variables = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUNBUFFERED": "1", **environment_for_child()}
        # A user's model would otherwise load on the first device, beside a rank and unknown to the plan.
        variables |= {} if sees_devices else NO_DEVICES
        with child_end:
            self.process = subprocess.Popen(
                [*module_command(module), str(child_end.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[child_end.fileno()],
                env={**os.environ, **variables},
                process_group=0,  # Ctrl-C and SIGTERM to the driver's group are the driver's to handle.
            )

    def cause_of_death(self) -> str:
        """Ends the child after its connection has closed, and says how it ended."""
        with contextlib.suppress(subprocess.TimeoutExpired):  # It closes its files a moment before it has a status.
            self.process.wait(_EXIT_WAIT_S)
        return describe_exit(self.close())

    def close(self) -> int:
        """Kills the child, and returns its exit status."""
        if not self.connection.closed:
            self.connection.close()
            kill_group(self.process.pid)
        status = self.process.wait()
        forget_child(self.process.pid)
        return status


def kill_group(pid: int) -> None:
    """Kills the leader of a process group, and what it has started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def describe_exit(status: int) -> str:
    """Completes the sentence "Its process ..." for an exit status, which is negative for a signal."""
    if status >= 0:
        return f"ended with status {status}"
    return f"was ended by {signal.Signals(-status).name if -status in set(signal.Signals) else f'signal {-status}'}"


def die_with_parent(by: signal.Signals = signal.SIGKILL) -> None:
    """Asks for a signal when the parent ends, since a child that hangs would never notice."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, by)


def connect_to_parent(kind: str) -> Connection:
    """Sets up the child of a `ChildProcess`, and returns its end of the connection. The watchdog calls it `kind`."""
    connection = Connection(int(sys.argv[1]))
    ignore_broken_pipes()
    start_child_heartbeat(kind)
    die_with_parent()
    os.set_inheritable(connection.fileno(), False)
    del sys.argv[1:]  # A user's file may parse its command line.
    return connection
