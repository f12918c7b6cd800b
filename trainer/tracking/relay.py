"""The driver's side of one tracker's process. Only a thread ever waits for that process, so training does not."""

import contextlib
import logging
import pickle
import queue
import signal
import subprocess
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import IO, cast

import psutil

from conf.saved import hide_secrets
from trainer.tracking import tracker_process
from trainer.tracking.messages import End, Entry, TrackerSetup
from workers.own_packages import module_command

log = logging.getLogger(__name__)

START_TIMEOUT_S = 30.0
MAX_BACKLOG = 100  # Past this many queued entries, new ones lose their samples, whose images would fill the memory.


class Relay:
    """Starts one tracker's process, and forwards messages to it from a thread.

    If the tracker fails, it is started once more in offline mode. If that fails too, the run goes on without it.
    """

    def __init__(self, name: str, setup: TrackerSetup, environment: dict[str, str], say: Callable[[str], None]) -> None:
        self.name = name
        self.environment = environment
        self.say = say
        self._backlog: queue.SimpleQueue[Entry | End] = queue.SimpleQueue()
        self._unsent: Entry | End | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._abandoned = False
        self._thread = threading.Thread(target=self._run, args=(setup,), name=f"tracker-{name}", daemon=True)
        self._thread.start()

    def send(self, message: Entry | End) -> None:
        """Queues a message without blocking. It is dropped if the tracker is off."""
        if isinstance(message, Entry) and self._backlog.qsize() >= MAX_BACKLOG:
            message = replace(message, samples={})
        if self._thread.is_alive():
            self._backlog.put(message)

    def wait(self, seconds: float) -> None:
        """Waits up to `seconds` for the tracker to finish."""
        self._thread.join(max(seconds, 0))

    def abandon(self) -> None:
        """Kills the tracker's process and its children, if it is still running."""
        with self._lock:
            self._abandoned = True
            if self._thread.is_alive():
                self._warn("is still busy, and is not awaited any longer. metrics.jsonl has every step")
            if self._process and self._process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    for child in psutil.Process(self._process.pid).children(recursive=True):
                        child.kill()
                self._process.kill()
        self._thread.join(1)

    def _run(self, setup: TrackerSetup) -> None:
        problem = self._attempt(setup)
        if problem and not setup.offline and not self._abandoned:
            self._warn(f"goes on offline: {problem}")
            problem = self._attempt(replace(setup, offline=True))
        if problem and not self._abandoned:
            self._warn(f"is off for the rest of this run: {problem}")

    def _attempt(self, setup: TrackerSetup) -> str | None:
        """Starts a tracker's process and feeds it until the run ends. Returns why that failed, or None on success."""
        timeout = 0 if setup.offline else START_TIMEOUT_S
        command = [*module_command(tracker_process.__name__), self.name, str(timeout)]
        with self._lock:
            if self._abandoned:
                return None
            try:
                # In a session of its own it has no terminal to prompt at, and Ctrl-C leaves it time to finish.
                self._process = process = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=self.environment,
                    start_new_session=True,
                )
            except OSError as error:
                return str(error)
        answers, reply = cast(IO[bytes], process.stdout), ""
        with contextlib.suppress(BrokenPipeError), cast(IO[bytes], process.stdin) as inbox:
            _write(inbox, setup)
            reply = answers.readline().decode().strip()
            if reply.startswith(tracker_process.STARTED):
                self.say(self._redact(f"{self.name}: {reply.removeprefix(tracker_process.STARTED)}"))
                reply = ""
                self._feed(inbox, answers)
                process.wait()
                return None
        if process.wait() == -signal.SIGALRM:
            return f"it did not answer within {timeout:g} s"
        return reply or f"its process ended with status {process.returncode}"

    def _feed(self, inbox: IO[bytes], answers: IO[bytes]) -> None:
        listener = threading.Thread(target=self._log_errors, args=(answers,), daemon=True)
        listener.start()
        while not isinstance(self._unsent, End):
            self._unsent = self._unsent or self._backlog.get()  # It is kept for a retry if this process dies.
            if isinstance(self._unsent, Entry):
                _write(inbox, self._unsent)
                self._unsent = None
        _write(inbox, self._unsent)
        listener.join()

    def _log_errors(self, answers: IO[bytes]) -> None:
        with answers:
            for line in answers:
                self._warn(f"reports: {line.decode().strip()}")

    def _warn(self, text: str) -> None:
        log.warning("The tracker %s %s.", self.name, self._redact(text).rstrip("."))

    def _redact(self, text: str) -> str:
        return hide_secrets(self.environment, text)


def _write(inbox: IO[bytes], message: TrackerSetup | Entry | End) -> None:
    pickle.dump(message, inbox)
    inbox.flush()
