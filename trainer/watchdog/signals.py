"""SIGTERM and Ctrl-C. The first waits for a safe point if there is work to save; a second does not."""

import contextlib
import os
import signal
import threading
import time
from typing import Any, Self

import psutil

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
ECHO_S = 0.05  # `timeout` and the like signal the process and then its group, which is one request.


class Stopped(BaseException):
    """The run ends because it was asked to. The message says what is saved."""

    def __init__(self, number: int, outcome: str = "There was no new step to save.") -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}. {outcome}")
        self.status = 128 + number


class StopRequests:
    def __init__(self) -> None:
        self.received: int | None = None
        self.can_wait = False  # Whether a safe point is coming.
        self._pid = os.getpid()
        self._first_time = 0.0
        self._old_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._old_handlers = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """However the run ends, the request holds, and so ends a sweep."""
        for number, handler in self._old_handlers.items():
            signal.signal(number, handler)
        if self.received and error is None:
            raise Stopped(self.received, "The run had come to its end.")
        if self.received and isinstance(error, Exception):
            raise Stopped(self.received, f"The run failed before it could save: {error}") from None

    def _on_signal(self, number: int, _: object) -> None:
        if os.getpid() != self._pid:  # A process that a user's function forked.
            os._exit(128 + number)
        if self.received is None:
            self.received, self._first_time = number, time.monotonic()
            if not self.can_wait:
                raise Stopped(number)
            _say(f"{signal.Signals(number).name}: saving at the end of this step. A second one exits at once.")
        elif time.monotonic() - self._first_time > ECHO_S:
            _say("Stopped at once. The checkpoints that exist are whole.")
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.kill()
            os._exit(128 + number)


def _say(text: str) -> None:
    """Not through `sys.stderr`, which the interrupted code may hold. Ctrl-C may also have ended a pipe's reader."""
    with contextlib.suppress(OSError):
        os.write(2, f"\n{text}\n".encode())
