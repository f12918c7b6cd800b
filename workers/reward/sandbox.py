"""Runs the rewards in a child process, because only killing a process stops a hang in native code.

It guards against accidents, and is no security boundary.
"""

import contextlib
import ctypes
import itertools
import os
import signal
import subprocess
import sys
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe

from conf.errors import ConfigError
from conf.reward_schema import RewardConfig
from workers.liveness import progress
from workers.liveness.heartbeat import environment_for_child, forget_child, start_child_heartbeat
from workers.output import ignore_broken_pipes
from workers.own_packages import module_command
from workers.reward.messages import CallLimits, Calls, Deliver, RewardResult, RunSettings
from workers.reward.scorer import Scorers
from workers.visible_devices import NO_DEVICES

_PR_SET_PDEATHSIG = 1
_EXIT_WAIT_S = 5


class Sandbox:
    """Runs the rewards in a child process, and replaces the child when it hangs or dies."""

    limits: dict[str, CallLimits]

    def __init__(self, config: RewardConfig, settings: RunSettings | None) -> None:
        self.config, self.settings = config, settings
        self._start()

    def score(self, label: str, calls: Calls, deliver: Deliver) -> None:
        """Makes the calls of one reward. A timeout or a crash fails all requests of the call that caused it."""

        def deliver_again(number: int, results: list[RewardResult]) -> None:
            deliver(number, [replace(result, was_called_again=True) for result in results])

        waiting = dict(calls)
        while waiting and (failure := self._stream(label, waiting, deliver)):
            running = {number: waiting.pop(number) for number in list(waiting)[: self.limits[label].max_concurrent]}
            for number, requests in running.items():
                if len(running) == 1:
                    deliver(number, [failure] * len(requests))
                else:  # One call can hold up or end the whole process, so each runs again alone.
                    self.score(label, {number: requests}, deliver_again)

    def _stream(self, label: str, waiting: Calls, deliver: Deliver) -> RewardResult | None:
        """Sends the calls, and removes each from `waiting` as it ends. Returns a failure if the child hangs or dies."""
        if self.connection.closed:
            self._start()
        try:
            self.connection.send((label, waiting))
            while waiting:
                if not self._wait_for_result(self.limits[label], waiting):
                    message = f"It took over reward.timeout_s={self.config.timeout_s:g} seconds a response."
                    return RewardResult(failure="timeout", message=message)
                number, results = self.connection.recv()
                del waiting[number]
                deliver(number, results)
        except (EOFError, OSError):
            return RewardResult(failure="crash", message=f"Its process {self._cause_of_death()}.")
        finally:
            if waiting:
                self.close()
        return None

    def _wait_for_result(self, limits: CallLimits, waiting: Calls) -> bool:
        """Returns whether any call ends in time. The largest running call has `timeout_s` for each of its responses."""
        if limits.asks_server:
            return self.connection.poll(None)
        for _ in range(max(map(len, itertools.islice(waiting.values(), limits.max_concurrent)))):
            if self.connection.poll(self.config.timeout_s):
                return True
            progress.tick()  # A large batch may rightly take longer than the watchdog would wait.
        return False

    def _cause_of_death(self) -> str:
        """Ends the child after its connection has closed, and says how it ended."""
        with contextlib.suppress(subprocess.TimeoutExpired):  # It closes its files a moment before it has a status.
            self.child.wait(_EXIT_WAIT_S)
        status = self.close()
        return f"ended with status {status}" if status >= 0 else f"was ended by {signal.Signals(-status).name}"

    def close(self) -> int:
        """Kills the child, and returns its exit status."""
        if not self.connection.closed:
            self.connection.close()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.child.pid, signal.SIGKILL)  # This also kills what the rewards have started.
        status = self.child.wait()
        forget_child(self.child.pid)
        return status

    def _start(self) -> None:
        """Starts the child, and waits until it has loaded the rewards.

        `reward.timeout_s` does not limit loading: a model-based reward may have to download its weights.
        """
        self.connection, child_end = Pipe()
        variables = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUNBUFFERED": "1", **environment_for_child()}
        # A reward's model would otherwise load on the first device, beside a rank and unknown to the plan.
        variables |= {} if self.config.sees_devices else NO_DEVICES
        with child_end:
            self.child = subprocess.Popen(
                [*module_command(__name__), str(child_end.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[child_end.fileno()],
                env={**os.environ, **variables},
                process_group=0,  # Ctrl-C and SIGTERM to the driver's group are the driver's to handle.
            )
        try:
            self.connection.send((self.config, self.settings))
            loaded = self.connection.recv()
        except (EOFError, OSError):
            loaded = ConfigError(f"While loading the rewards, their process {self._cause_of_death()}. See its output.")
        if isinstance(loaded, ConfigError):
            self.close()
            raise loaded
        self.limits = loaded


def _serve(connection: Connection) -> None:
    """Loads the rewards in the child, and answers the parent's requests until the connection closes."""
    ignore_broken_pipes()
    start_child_heartbeat("sandbox")
    if sys.platform == "linux":  # A child that hangs would never notice that its parent is gone.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.set_inheritable(connection.fileno(), False)
    del sys.argv[1:]  # A reward file may parse its command line.
    try:
        scorers = Scorers(*connection.recv())
    except ConfigError as error:
        connection.send(error)
        return
    connection.send(scorers.limits)
    while True:
        try:
            label, calls = connection.recv()
        except EOFError:
            return
        scorers.score(label, calls, lambda *answer: connection.send(answer))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
