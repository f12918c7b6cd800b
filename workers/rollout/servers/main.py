"""The engine's process: it runs one call after another, until its rank is gone."""

import importlib
import os
import pickle
import signal
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any

from conf.errors import ConfigError
from workers.liveness.heartbeat import start_child_heartbeat


def serve(module: str, calls: int, lifeline: int) -> None:
    """The first call makes the module's `Server`. The numbers are file descriptors."""
    for descriptor in (calls, lifeline):
        os.set_inheritable(descriptor, False)  # Or the engine's children would hide this process's death.
    threading.Thread(target=_end_with_rank, args=(lifeline,), daemon=True).start()
    start_child_heartbeat("engine")
    connection, server = Connection(calls), None
    while True:
        try:
            message = connection.recv_bytes()
        except EOFError:
            os.killpg(0, signal.SIGKILL)
        result: Any = None
        try:
            method, arguments = pickle.loads(message)
            if server is None:
                server = importlib.import_module(module).Server(*arguments)
            else:
                result = getattr(server, method)(*arguments)
        except ConfigError as refusal:
            result = refusal
        except Exception:
            result = RuntimeError(f"In the engine's process:\n{traceback.format_exc()}")
        connection.send_bytes(pickle.dumps(result))


def _end_with_rank(lifeline: int) -> None:
    """Nothing is ever written to it. This process leads a group of its own, which holds the engine's children."""
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)
