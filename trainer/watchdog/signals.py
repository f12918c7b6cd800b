"""Handles SIGTERM and Ctrl-C. The first signal waits for a safe point if there is work to save; a second exits."""

import contextlib
import os
import signal
import threading
import time
from typing import Any, Self

import psutil

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Signals this close together are one request: `timeout` and the like signal the process and then its group.
DUPLICATE_WINDOW_S = 0.05


class Stopped(BaseException):
    """Ends the run because a signal asked for it. The message says what was saved."""

    def __init__(self, number: int, outcome: str = "There was no new step to save.") -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}. {outcome}")
        self.status = 128 + number


class StopRequests:
    """A context that catches SIGINT and SIGTERM.

    While `can_wait` is set, the first signal is only recorded in `received`, for the loop to act on. At other times it
    raises `Stopped`.
    """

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
        """Restores the handlers. If a signal came, it raises `Stopped` however the run ended, so a sweep stops too."""
        for number, handler in self._old_handlers.items():
            signal.signal(number, handler)
        if self.received and error is None:
            raise Stopped(self.received, "The run had come to its end.")
        if self.received and isinstance(error, Exception):
            raise Stopped(self.received, f"The run failed before it could save: {error}") from None

    def _on_signal(self, number: int, _: object) -> None:
        if os.getpid() != self._pid:  # This process was forked by a user's function.
            os._exit(128 + number)
        if self.received is None:
            self.received, self._first_time = number, time.monotonic()
            if not self.can_wait:
                raise Stopped(number)
            _write_to_stderr(
                f"{signal.Signals(number).name}: saving at the end of this step. A second one exits at once."
            )
        elif time.monotonic() - self._first_time > DUPLICATE_WINDOW_S:
            _write_to_stderr("Stopped at once. The checkpoints that exist are whole.")
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.kill()
            os._exit(128 + number)


def _write_to_stderr(text: str) -> None:
    """Writes straight to file descriptor 2, since the interrupted code may hold the lock of `sys.stderr`.

    Errors are ignored, because Ctrl-C may also have ended a pipe's reader.
    """
    with contextlib.suppress(OSError):
        os.write(2, f"\n{text}\n".encode())
