"""Runs the rewards in a child process, because only killing a process stops a hang in native code.

It guards against accidents, and is no security boundary.
"""

import asyncio
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection, Pipe

from conf.errors import ConfigError, ResourceUnavailable
from conf.reward_schema import RewardConfig
from workers.liveness.heartbeat import environment_for_child, forget_child, start_child_heartbeat
from workers.output import ignore_broken_pipes
from workers.reward.adapters import Scorer
from workers.reward.messages import RewardRequest, RewardResult, RunSettings
from workers.reward.registry import resolve_rewards
from workers.visible_devices import NO_DEVICES

_PR_SET_PDEATHSIG = 1


def gpu_advice(error: str) -> str:
    """Returns advice on giving rewards a device if the error mentions one, and an empty string otherwise."""
    is_about_devices = any(word in error for word in ("CUDA", "GPU", "NPU"))
    advice = " Rewards see a device only with reward.num_gpus or reward.shared_gpu_memory_gb."
    return advice if is_about_devices else ""


class Scorers:
    """Constructs the configured rewards and runs them in this process."""

    def __init__(self, config: RewardConfig, settings: RunSettings) -> None:
        # One event loop serves the whole run: an async reward may keep a client that is bound to it.
        self.loop = asyncio.new_event_loop()
        self.scorers = []
        for spec in resolve_rewards(config):
            try:
                self.scorers.append(Scorer(spec, settings, self.loop))
            except ConfigError:
                raise
            except Exception as error:
                frame = traceback.extract_tb(error.__traceback__)[-1]
                kind = ResourceUnavailable if isinstance(error, ImportError | OSError) else ConfigError
                raise kind(
                    f"Cannot construct the reward {spec.label}: {type(error).__name__}: {error} "
                    f"({frame.filename}, line {frame.lineno}). "
                    f"Fix it, or give it arguments as reward.kwargs.{spec.label}.NAME=VALUE.{gpu_advice(str(error))}"
                ) from None

    def score(self, reward: int, requests: list[RewardRequest]) -> list[RewardResult]:
        """Scores the requests with the reward at index `reward`."""
        return self.scorers[reward].score(requests)

    def close(self) -> None:
        self.loop.close()


class Sandbox:
    """Runs the rewards in a child process, and replaces the child when it hangs or dies."""

    def __init__(self, config: RewardConfig, settings: RunSettings) -> None:
        self.config, self.settings = config, settings
        self._start()

    def score(self, reward: int, requests: list[RewardRequest]) -> list[RewardResult]:
        """Scores the requests with the reward at index `reward`. A timeout or a crash fails all of the requests."""
        if self.connection.closed:
            self._start()
        try:
            self.connection.send((reward, requests))
            if self.connection.poll(self.config.timeout_s):
                return self.connection.recv()
            kind, message = "timeout", f"It took over reward.timeout_s={self.config.timeout_s:g} seconds."
            self.close()
        except (EOFError, OSError):
            kind, message = "crash", f"Its process ended with status {self.close()}."
        return [RewardResult(failure=kind, message=message)] * len(requests)

    def close(self) -> int:
        """Kills the child, and returns its exit status."""
        self.connection.close()
        if self.child.returncode is None:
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
                [sys.executable, "-m", __name__, str(child_end.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[child_end.fileno()],
                env={**os.environ, **variables},
                process_group=0,  # Ctrl-C and SIGTERM to the driver's group are the driver's to handle.
            )
        try:
            self.connection.send((self.config, self.settings))
            error = self.connection.recv()
        except (EOFError, OSError):
            error = ConfigError(f"Loading the rewards ended their process with status {self.close()}. See its output.")
        if error:
            self.close()
            raise error


def _serve(connection: Connection) -> None:
    """Loads the rewards in the child, and answers the parent's requests until the connection closes."""
    ignore_broken_pipes()
    start_child_heartbeat("sandbox")
    if sys.platform == "linux":  # A child that hangs would never notice that its parent is gone.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.set_inheritable(connection.fileno(), False)
    try:
        scorers = Scorers(*connection.recv())
    except ConfigError as error:
        connection.send(error)
        return
    connection.send(None)
    while True:
        try:
            call = connection.recv()
        except EOFError:
            return
        connection.send(scorers.score(*call))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
