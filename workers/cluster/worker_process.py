"""One worker process. Colocated roles live in it side by side and can share weights and caches."""

import contextlib
import os
import socket
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from conf.errors import ConfigError, RunFailure
from workers.liveness.heartbeat import Heartbeat, folder_of
from workers.object_ref import LocalRef, ObjectRef

T = TypeVar("T")


class WorkerError(RunFailure):
    """A worker raised, died or stalled. New workers may well get past that."""


class CallFailure(WorkerError):
    """What one rank's call came to. It may be only the consequence of another's death, so it names no rank."""

    pool = phase = ""  # The driver knows these.

    def __init__(self, rank: int, details: str, is_death: bool = False) -> None:
        super().__init__(rank, details, is_death)
        self.rank, self.details, self.is_death = rank, details, is_death

    def __str__(self) -> str:
        return self.details


class SharedError(OSError):
    """Every rank raises it, for what went wrong on one."""

    rank: int


@dataclass(frozen=True)
class WorkerInfo:
    role: str
    rank: int
    host: str
    pid: int


class WorkerProcess:
    address = "127.0.0.1"  # Where other ranks reach this one.
    accelerator: str | None = None  # The id of the one that it was assigned.

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.workers: dict[str, Any] = {}
        # Names each call in a trace, while one is recorded.
        self.label: Callable[[str], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        self.pulse: Heartbeat | None = None

    def attach(self, pool: str, watch: str) -> None:
        """From here on, the watchdog sees this process."""
        with self._answering():
            self.pulse = Heartbeat(folder_of(watch), pool, self.rank)

    def share(self, value: T) -> ObjectRef[T]:
        return LocalRef(value)

    def create(self, role: str, factory: Callable[..., Any], arguments: tuple[Any, ...]) -> WorkerInfo:
        """A worker's constructor gets this host first, to find the roles that came before it."""
        with self._answering(unless=(ConfigError,)):
            self.workers[role] = factory(self, *arguments)
        # A worker that does its work in a process of its own names that one.
        return WorkerInfo(role, self.rank, socket.gethostname(), getattr(self.workers[role], "pid", os.getpid()))

    def run(self, role: str, method: str, arguments: tuple[Any, ...]) -> Any:
        with self._answering(), self.label(f"{role}.{method}"):
            return getattr(self.workers[role], method)(*arguments)

    @contextlib.contextmanager
    def _answering(self, unless: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        if self.pulse:
            self.pulse.make_current()
        try:
            yield
        except unless:
            raise
        except (Exception, SystemExit) as error:
            # As text: the exception's own class may not exist in the driver.
            rank = error.rank if isinstance(error, SharedError) else self.rank
            raise CallFailure(rank, traceback.format_exc().strip()) from error
        finally:
            if self.pulse:
                self.pulse.count_answer()
