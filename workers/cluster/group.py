"""Worker groups: how the one driver calls the ranks of a role, under any executor."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar, TypeVarTuple

from workers.cluster.host import WorkerInfo

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Worker = TypeVar("Worker")
Item = TypeVar("Item")
Arguments = TypeVarTuple("Arguments")

# A call under way. Calling it waits for the result, or raises the worker's error.
Pending = Callable[[], T]


class Shared(Protocol[T_co]):
    """A large value that is stored once and fetched only by the workers that need it."""

    def get(self) -> T_co: ...


class Process(Protocol):
    """The driver's handle on one `Host`."""

    def send(self, action: str, role: str, *arguments: Any) -> Pending[Any]:
        """Start the `Host` method `action` for a role."""


class Executor(Protocol):
    def model_processes(self, device: str) -> list[Process]:
        """One process per training rank, each with a device."""

    def reward_processes(self, count: int, gpus_each: float) -> list[Process]: ...

    def share(self, value: T) -> Shared[T]: ...


class WorkerGroup(Generic[Worker]):
    def __init__(
        self, role: str, processes: Sequence[Process], factory: Callable[..., Worker], *arguments: Any
    ) -> None:
        self.role = role
        self.processes = processes
        self._starting = [process.send("create", role, factory, arguments) for process in processes]

    def wait_until_started(self) -> list[WorkerInfo]:
        return [started() for started in self._starting]

    def broadcast(self, method: Callable[[Worker, *Arguments], T], *arguments: *Arguments) -> list[T]:
        """Run the same call on every rank; one result per rank."""
        calls = [process.send("run", self.role, method.__name__, arguments) for process in self.processes]
        return [call() for call in calls]

    def scatter(
        self, method: Callable[[Worker, list[Item], *Arguments], list[T]], items: list[Item], *arguments: *Arguments
    ) -> Pending[list[T]]:
        """Give each rank a slice of `items`; the results come back joined, in order."""
        bounds = [len(items) * rank // len(self.processes) for rank in range(len(self.processes) + 1)]
        calls = [
            process.send("run", self.role, method.__name__, (items[start:end], *arguments))
            for process, start, end in zip(self.processes, bounds, bounds[1:], strict=False)
        ]
        return lambda: [result for call in calls for result in call()]
