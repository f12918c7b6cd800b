"""The main loop of an engine's process, which runs the calls of its rank until that rank is gone."""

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


def serve(module: str, kind: str, calls: int, lifeline: int) -> None:
    """Runs calls forever. The first call constructs the `Server` of `module`.

    `kind` names the process in its heartbeat. `calls` and `lifeline` are the file descriptors of two pipes to the rank.
    """
    for descriptor in (calls, lifeline):
        os.set_inheritable(descriptor, False)  # Otherwise the engine's children would hide this process's death.
    threading.Thread(target=_exit_with_rank, args=(lifeline,), daemon=True).start()
    start_child_heartbeat(kind)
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
        except ConfigError as error:
            result = error
        except Exception:
            result = RuntimeError(f"In the engine's process:\n{traceback.format_exc()}")
        connection.send_bytes(pickle.dumps(result))


def _exit_with_rank(lifeline: int) -> None:
    """Kills this process's group, which includes the engine's children, once the rank is gone.

    Nothing is ever written to the lifeline, so the read returns only when the rank's end of it closes.
    """
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)
