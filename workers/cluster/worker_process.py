"""One worker process. Colocated roles live in it side by side and can share weights and caches."""

import contextlib
import os
import socket
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from conf.errors import ConfigError, RunFailure
from workers.liveness.heartbeat import Heartbeat, heartbeat_folder
from workers.object_ref import LocalRef, ObjectRef

T = TypeVar("T")


class WorkerError(RunFailure):
    """A worker raised, died or stalled. Restarting the workers may get the run past it."""


class CallFailure(WorkerError):
    """The failure of a call on one rank.

    Its message names no rank, because the failure may be only the consequence of another rank's death.
    """

    pool = phase = ""  # The driver fills these in.

    def __init__(self, rank: int, details: str, is_death: bool = False) -> None:
        super().__init__(rank, details, is_death)
        self.rank, self.details, self.is_death = rank, details, is_death

    def __str__(self) -> str:
        return self.details


class CollectiveIOError(OSError):
    """An I/O error that every rank raises, although it happened only on `rank`."""

    rank: int


@dataclass(frozen=True)
class WorkerInfo:
    """The host and process in which one rank of a role runs."""

    role: str
    rank: int
    host: str
    pid: int


class WorkerProcess:
    """Holds one rank's workers, by role, and runs the driver's calls on them."""

    address = "127.0.0.1"  # Other ranks reach this one at this address.
    accelerator: str | None = None  # The id of the accelerator that this process was assigned.
    session_id = ""  # Temporary files have it in their names; see `leftovers`.

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.workers: dict[str, Any] = {}
        # This context wraps each call. While the profiler records, it names the call in the trace.
        self.label: Callable[[str], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        self.heartbeat: Heartbeat | None = None

    def attach(self, pool: str, session_id: str) -> None:
        """Starts this process's heartbeat, through which the watchdog sees it."""
        with self._handling_call():
            self.session_id = session_id
            self.heartbeat = Heartbeat(heartbeat_folder(session_id), pool, self.rank)

    def share(self, value: T) -> ObjectRef[T]:
        """Returns a reference through which the driver and other workers can fetch the value."""
        return LocalRef(value)

    def create(self, role: str, factory: Callable[..., Any], arguments: tuple[Any, ...]) -> WorkerInfo:
        """Constructs a role's worker as `factory(self, *arguments)`.

        The worker gets this process so that it can find the roles that were created before it.
        """
        with self._handling_call(passed_through=(ConfigError,)):
            self.workers[role] = factory(self, *arguments)
        # A worker that does its work in a child process has that child's `pid`.
        return WorkerInfo(role, self.rank, socket.gethostname(), getattr(self.workers[role], "pid", os.getpid()))

    def run(self, role: str, method: str, arguments: tuple[Any, ...]) -> Any:
        """Calls a method of a role's worker, and returns its result."""
        with self._handling_call(), self.label(f"{role}.{method}"):
            return getattr(self.workers[role], method)(*arguments)

    @contextlib.contextmanager
    def _handling_call(self, passed_through: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        """Counts a call in the heartbeat, and turns any error but `passed_through` into a `CallFailure`."""
        if self.heartbeat:
            self.heartbeat.make_current()
        try:
            yield
        except passed_through:
            raise
        except (Exception, SystemExit) as error:
            # The error travels as text, since its class may not exist in the driver.
            rank = error.rank if isinstance(error, CollectiveIOError) else self.rank
            raise CallFailure(rank, traceback.format_exc().strip()) from error
        finally:
            if self.heartbeat:
                self.heartbeat.count_finished_call()
