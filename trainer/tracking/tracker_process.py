"""The child process that passes the messages on its stdin to one tracker's library.

It runs as `python -m trainer.tracking.tracker_process NAME SECONDS`, where SECONDS limits the library's start-up. It
answers with one line once it has started, and one for each error. What the library prints is dropped.
"""

import contextlib
import importlib
import os
import pickle
import signal
import sys
from collections.abc import Callable
from typing import BinaryIO

from trainer.tracking.messages import Client, End, Entry

STARTED = "started "
ORPHAN_TIMEOUT_S, EXIT_TIMEOUT_S = 60, 10


def serve(name: str, start_timeout_s: float, inbox: BinaryIO, answer: Callable[[str], None]) -> None:
    """Starts the tracker's client, and logs each entry from `inbox` until the run ends."""
    setup = pickle.load(inbox)
    module = importlib.import_module(f"trainer.tracking.clients.{name}")
    # The alarm ends this process wherever the library is stuck, also when no driver is left to do it.
    signal.setitimer(signal.ITIMER_REAL, start_timeout_s)
    client: Client = module.Client(setup)
    signal.alarm(0)
    answer(STARTED + client.location)
    while isinstance(message := _receive(inbox), Entry):
        try:
            client.log(message)
        except Exception as error:
            answer(f"cannot log step {message.step} ({type(error).__name__}: {error})")
    client.finish(message.failed)


def _receive(inbox: BinaryIO) -> Entry | End:
    try:
        return pickle.load(inbox)
    except (EOFError, pickle.UnpicklingError):  # The driver was killed.
        signal.alarm(ORPHAN_TIMEOUT_S)
        return End(failed=True)


def main(name: str, start_timeout_s: str) -> None:
    inbox, outbox = os.fdopen(os.dup(0), "rb"), os.dup(1)
    for stream in (0, 1):  # A login prompt must not read the messages, nor a print reach the driver.
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)

    def answer(text: str) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(outbox, text.replace("\n", " ").encode(errors="replace") + b"\n")

    try:
        serve(name, float(start_timeout_s), inbox, answer)
    except Exception as error:
        answer(f"{type(error).__name__}: {error}")
        os._exit(1)  # This skips the library's exit handlers, which would wait for its server once more.
    signal.alarm(EXIT_TIMEOUT_S)


if __name__ == "__main__":
    main(*sys.argv[1:])
