"""Runs the rewards in a child process, because only killing a process stops a hang in native code.

It guards against accidents, and is no security boundary.
"""

import itertools
from dataclasses import replace
from multiprocessing.connection import Connection

from conf.errors import ConfigError
from conf.reward_schema import RewardConfig
from workers.child_process import ChildProcess, connect_to_parent
from workers.liveness import progress
from workers.reward.messages import CallLimits, Calls, Deliver, RewardResult, RunSettings
from workers.reward.scorer import Scorers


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
            return RewardResult(failure="crash", message=f"Its process {self.child.cause_of_death()}.")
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

    def close(self) -> int:
        """Kills the child, and returns its exit status."""
        return self.child.close()

    def _start(self) -> None:
        """Starts the child, and waits until it has loaded the rewards.

        `reward.timeout_s` does not limit loading: a model-based reward may have to download its weights.
        """
        self.child = ChildProcess(__name__, self.config.sees_devices)
        self.connection = self.child.connection
        try:
            self.connection.send((self.config, self.settings))
            loaded = self.connection.recv()
        except (EOFError, OSError):
            cause = self.child.cause_of_death()
            loaded = ConfigError(f"While loading the rewards, their process {cause}. See its output.")
        if isinstance(loaded, ConfigError):
            self.close()
            raise loaded
        self.limits = loaded


def _serve(connection: Connection) -> None:
    """Loads the rewards in the child, and answers the parent's requests until the connection closes."""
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
    _serve(connect_to_parent("sandbox"))
