"""One worker process. Colocated roles live in it side by side and can share weights and caches."""

import contextlib
import os
import socket
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from conf.errors import Refusal, RunFailure
from workers.cluster.shared import Local, Shared

T = TypeVar("T")


class WorkerError(RunFailure):
    """A worker raised or died. The message has its role, its rank and its traceback."""


@dataclass(frozen=True)
class WorkerInfo:
    role: str
    rank: int
    host: str
    pid: int


class Host:
    address = "127.0.0.1"  # Where other ranks reach this one.
    accelerator: str | None = None  # The id of the one that it was assigned.

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.workers: dict[str, Any] = {}
        # Names each call in a trace, while one is recorded.
        self.label: Callable[[str], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext

    def share(self, value: T) -> Shared[T]:
        return Local(value)

    def create(self, role: str, factory: Callable[..., Any], arguments: tuple[Any, ...]) -> WorkerInfo:
        """A worker's constructor gets this host first, to find the roles that came before it."""
        with self._blame(role, "start-up", unless=(Refusal,)):
            self.workers[role] = factory(self, *arguments)
        # A worker that does its work in a process of its own names that one.
        return WorkerInfo(role, self.rank, socket.gethostname(), getattr(self.workers[role], "pid", os.getpid()))

    def run(self, role: str, method: str, arguments: tuple[Any, ...]) -> Any:
        with self._blame(role, method), self.label(f"{role}.{method}"):
            return getattr(self.workers[role], method)(*arguments)

    @contextlib.contextmanager
    def _blame(self, role: str, action: str, unless: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        try:
            yield
        except unless:
            raise
        except (Exception, SystemExit) as error:
            # As text: the exception's own class may not exist in the driver.
            raise WorkerError(f"{role} rank {self.rank} raised in {action}:\n{traceback.format_exc()}") from error
