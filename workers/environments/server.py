"""The process that loads the user's code once, and forks the processes that run episodes.

A request is the name of a module to import before a fork, followed by the new process's connection; or the id of a
killed process, whose exit status is the reply.
"""

import contextlib
import importlib
import os
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NoReturn

from PIL import Image

from conf.episode_schema import MultiTurnConfig
from conf.errors import ConfigError
from workers.child_process import connect_to_parent, die_with_parent, kill_group
from workers.environments.loading import load_adapter
from workers.environments.runner import Runner


def _serve(connection: Connection) -> None:
    config: MultiTurnConfig = connection.recv()
    try:
        runner = Runner(load_adapter(config), config.max_observation_mb)
    except ConfigError as error:
        connection.send(error)
        return
    Image.preinit()
    children: set[int] = set()

    def end_all(*_: object) -> NoReturn:
        for pid in children:
            kill_group(pid)  # A child dies with this process anyway, but a browser that it started would not.
        os._exit(0)

    signal.signal(signal.SIGTERM, end_all)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # The user's code must not take the children's statuses.
    die_with_parent(signal.SIGTERM)
    with contextlib.suppress(EOFError, OSError):
        connection.send(None)
        while True:
            request = connection.recv()
            if isinstance(request, int):
                children.remove(request)
                connection.send(os.waitstatus_to_exitcode(os.waitpid(request, 0)[1]))
                continue
            with Connection(recv_handle(connection)) as child_end:
                if request:
                    importlib.import_module(request)
                forked = _fork(runner, child_end, connection)
            if isinstance(forked, int):
                children.add(forked)
            connection.send(forked)
    end_all()


def _fork(runner: Runner, child_end: Connection, own_end: Connection) -> int | OSError:
    """Starts a process that answers on `child_end`. Returns its id, or why the system refused."""
    parent = os.getpid()
    sys.stdout.flush()
    try:
        pid = os.fork()
    except OSError as error:
        return error
    if pid:
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)  # The child gets no request before this, so all that it starts is in its group.
        return pid
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        die_with_parent()
        own_end.close()
        # Whatever the user's code starts must not hold the connection open, or a death would look like a hang.
        os.set_inheritable(child_end.fileno(), False)
        os.register_at_fork(after_in_child=child_end.close)
        if os.getppid() == parent:
            _reseed()
            runner.serve(child_end)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _reseed() -> None:
    """Gives a fork random numbers of its own. Python's `random` does so by itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


if __name__ == "__main__":
    _serve(connect_to_parent("environments"))
