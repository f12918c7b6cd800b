"""Keeps the processes that run episodes: has them forked, limits the time of their answers, and uses them again."""

import contextlib
import resource
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from typing import Any

from conf.episode_schema import KEY, MultiTurnConfig
from conf.errors import ConfigError
from workers.child_process import ChildProcess, describe_exit, kill_group
from workers.environments import server
from workers.environments.messages import EnvironmentInfo
from workers.liveness import progress
from workers.turn import Failure

_START_LIMIT_S = 120.0  # The least time that a new process gets to construct its tools, which may load a model.
_SERVER_LIMIT_S = 60.0
_TICK_S = 1.0
_CLOSED = Failure("crash", "The environments' processes were closed.")


@dataclass(frozen=True, eq=False)
class EpisodeProcess:
    """A process that serves one episode at a time."""

    pid: int
    connection: Connection
    parent: ChildProcess


class ProcessPool:
    """Has as many processes as are in use at once. A server, which has loaded the user's code, forks them."""

    info: EnvironmentInfo

    def __init__(self, config: MultiTurnConfig) -> None:
        self._config = config
        self._idle: list[EpisodeProcess] = []
        self._all: set[EpisodeProcess] = set()
        self._is_closed = False
        self._lock = threading.Lock()  # For the three above.
        self._server: ChildProcess | None = None
        self._server_lock = threading.RLock()
        self._starter = ThreadPoolExecutor(1, "environments")  # The server dies with the thread that started it.
        _raise_open_file_limit()
        try:
            self.info = self._describe()
        except BaseException:
            self.close()
            raise

    def take(self, preload: str) -> EpisodeProcess | Failure:
        """Returns an idle process, or a new one. The server imports the module `preload`, so that no fork has to."""
        while process := self._pop_idle():
            if process.parent.process.poll() is None and not process.connection.poll():
                return process
            self._discard(process)  # It died while it was idle.
        try:
            process = self._fork(preload)
        except (OSError, EOFError, ConfigError) as error:
            return _CLOSED if self._is_closed else Failure("crash", f"Cannot start a process for it: {error}")
        ready = self.ask(process, self.info, max(self._config.timeout_s, _START_LIMIT_S))
        if isinstance(ready, ConfigError):
            self._discard(process)
            return Failure("exception", str(ready))
        return ready if isinstance(ready, Failure) else process

    def give_back(self, process: EpisodeProcess) -> None:
        """Keeps a process for another episode, unless enough are idle."""
        with self._lock:
            if process in self._all and len(self._idle) < self._config.max_concurrent:
                self._idle.append(process)
                return
        self._discard(process)

    def ask(self, process: EpisodeProcess, request: Any, limit_s: float | None = None) -> Any:
        """Returns a process's reply. If it hangs or dies, ends it and returns a Failure."""
        limit_s = limit_s or self._config.timeout_s
        try:
            process.connection.send(request)
            if _wait(process.connection, limit_s):
                return process.connection.recv()
        except BlockingIOError:  # It stopped in the middle of a message.
            pass
        except (EOFError, OSError):
            cause = self._discard(process)
            return _CLOSED if self._is_closed else Failure("crash", f"Its process {cause}.")
        self._discard(process)
        if limit_s != self._config.timeout_s:
            return Failure("timeout", f"Its process took over {limit_s:g} seconds to start.")
        return Failure("timeout", f"It took over {KEY}.timeout_s={limit_s:g} seconds.")

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            processes, idle, self._all, self._idle = self._all, self._idle, set(), []
        for process in processes:
            kill_group(process.pid)  # A thread that waits for it wakes up, and closes its connection.
        for process in idle:
            process.connection.close()
        with self._server_lock:
            if self._server:
                self._server.close()
        self._starter.shutdown()

    def _describe(self) -> EnvironmentInfo:
        """Asks a process that is then thrown away, since finding schemas imports much. Loading has no time limit."""
        try:
            process = self._fork("")
        except (EOFError, OSError) as error:
            raise ConfigError(f"Cannot start a process for the environment or the tools: {error}") from None
        try:
            process.connection.send(None)
            process.connection.poll(None)
            described = process.connection.recv()
        except (EOFError, OSError):
            raise _died_while_loading(self._discard(process)) from None
        self._discard(process)
        if isinstance(described, ConfigError):
            raise described
        return described

    def _pop_idle(self) -> EpisodeProcess | None:
        with self._lock:
            return self._idle.pop() if self._idle else None

    def _fork(self, preload: str) -> EpisodeProcess:
        connection, child_end = Pipe()
        with child_end, self._server_lock:
            _limit_transfers(connection, max(self._config.timeout_s, _TICK_S))
            try:
                parent = self._live_server()
                pid = _ask_server(parent, preload, child_end)
            except EOFError:  # The server has died unnoticed.
                parent = self._live_server()
                pid = _ask_server(parent, preload, child_end)
            if isinstance(pid, OSError):
                raise pid
            process = EpisodeProcess(pid, connection, parent)
            with self._lock:
                if not self._is_closed:
                    self._all.add(process)
                    return process
        kill_group(pid)
        raise EOFError

    def _discard(self, process: EpisodeProcess) -> str:
        """Kills a process and what it has started, and says how it ended."""
        process.connection.close()
        with self._lock:
            if process not in self._all:
                return "was closed"
            self._all.remove(process)
        kill_group(process.pid)
        with self._server_lock, contextlib.suppress(EOFError):
            return describe_exit(_ask_server(process.parent, process.pid))
        return "ended with the process that had forked it"

    def _live_server(self) -> ChildProcess:
        """Returns the server. If there is none, starts one and waits until it has loaded the user's code."""
        if self._is_closed:
            raise EOFError
        if self._server and not self._server.connection.closed:
            return self._server
        started = self._server = self._starter.submit(ChildProcess, server.__name__).result()
        try:
            started.connection.send(self._config)
            while not started.connection.poll(_TICK_S):
                if self._is_closed:
                    started.close()
            error = started.connection.recv()
        except (EOFError, OSError):
            error = _died_while_loading(started.cause_of_death())
        if error:
            started.close()
            raise error
        return started


def _ask_server(parent: ChildProcess, request: str | int, child_end: Connection | None = None) -> Any:
    """Returns the server's reply. If it hangs or has died, ends it and raises EOFError."""
    with contextlib.suppress(EOFError, OSError):
        parent.connection.send(request)
        if child_end:
            send_handle(parent.connection, child_end.fileno(), parent.process.pid)
        if _wait(parent.connection, _SERVER_LIMIT_S):
            return parent.connection.recv()
    parent.close()
    raise EOFError("the process that forks them has ended.")


def _wait(connection: Connection, limit_s: float) -> bool:
    """Returns whether a reply starts in time. The wait counts as progress, since it has a limit of its own."""
    deadline = time.monotonic() + limit_s
    while not connection.poll(min(max(deadline - time.monotonic(), 0), _TICK_S)):
        if time.monotonic() >= deadline:
            return False
        progress.tick()
    return True


def _died_while_loading(cause: str) -> ConfigError:
    return ConfigError(f"While loading the environment or the tools, their process {cause}. See its output.")


def _limit_transfers(connection: Connection, limit_s: float) -> None:
    """Makes a send or a receive that stands still for this long raise BlockingIOError."""
    borrowed = socket.socket(fileno=connection.fileno())
    try:
        borrowed.setblocking(True)
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            borrowed.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(min(limit_s, 2**30)) + 1, 0))
    finally:
        borrowed.detach()


def _raise_open_file_limit() -> None:
    """Each process takes one open file here, and the usual limit of 1024 is less than a step's episodes."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
