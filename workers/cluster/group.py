"""Worker groups: how the one driver calls the ranks of a role, under any executor."""

import itertools
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar, TypeVarTuple

from workers.buckets import even_slices
from workers.cluster.worker_process import WorkerInfo
from workers.object_ref import ObjectRef

T = TypeVar("T")
Worker = TypeVar("Worker")
Item = TypeVar("Item")
Arguments = TypeVarTuple("Arguments")

# A call under way. Calling it waits for the result, or raises the worker's error.
Pending = Callable[[], T]


def together(*calls: Pending[Any]) -> None:
    """Waits for calls in different pools that wait for each other, so ends when any fails."""
    outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def wait_for(call: Pending[Any]) -> None:
        try:
            call()
            outcomes.put(None)
        except Exception as error:
            outcomes.put(error)

    for call in calls:
        threading.Thread(target=wait_for, args=(call,), daemon=True).start()
    for _ in calls:
        if error := outcomes.get():
            raise error


@dataclass(frozen=True)
class PoolShape:
    nodes: int
    per_node: int

    @property
    def ranks(self) -> int:
        return self.nodes * self.per_node


class Pool(Protocol):
    """The driver's handle on some `WorkerProcess`s, one for each rank. Neighbouring ranks share a node."""

    def __len__(self) -> int: ...

    def send(self, action: str, role: str, arguments: Sequence[tuple[Any, ...]]) -> Pending[list[Any]]:
        """Start the `WorkerProcess` method `action` for a role, on each rank with its own arguments.

        The wait ends when any rank fails, since the others may be waiting for that one.
        """

    def cause_of_death(self, rank: int) -> str:
        """Whatever the executor knows of it."""


class Launcher(Protocol):
    """The part of an executor that the roles use."""

    def devices_by_node(self, kind: str) -> list[int]: ...

    def model_pools(self, kind: str, shapes: dict[str, PoolShape], defaults: dict[str, str]) -> dict[str, Pool]:
        """Each rank has a device of its own, and those `defaults` in its environment that the user has not set."""

    def reward_pool(self, count: int, gpus_each: float, shares_devices: bool) -> Pool:
        """With `shares_devices`, each worker sees the device of one of the actor's ranks, in turn."""

    def share(self, value: T) -> ObjectRef[T]: ...


class Executor(Launcher, Protocol):
    watch: str  # Names the folder, on each node, in which the present workers show signs of life.

    def on_nodes(self, function: Callable[..., T], timeout_s: float, *arguments: Any) -> list[T]:
        """Calls it with `watch` on each node that has workers, outside them. A node that is late is left out."""

    def end_workers(self) -> None:
        """Also those that are frozen, and their children. Any thread may call it; calls under way then fail."""

    def release(self) -> None:
        """Frees what the workers held. New ones can then be started."""


class WorkerGroup(Generic[Worker]):
    def __init__(self, role: str, pool: Pool, factory: Callable[..., Worker], *arguments: Any) -> None:
        self.role = role
        self.pool = pool
        self.wait_until_started: Pending[list[WorkerInfo]] = pool.send(
            "create", role, [(factory, arguments)] * len(pool)
        )

    def each(
        self, method: Callable[[Worker, Item, *Arguments], T], items: Sequence[Item], *arguments: *Arguments
    ) -> Pending[list[T]]:
        """Give each rank its own item; one result per rank."""
        return self.pool.send("run", self.role, [(method.__name__, (item, *arguments)) for item in items])

    def broadcast(self, method: Callable[[Worker, *Arguments], T], *arguments: *Arguments) -> list[T]:
        """Run the same call on every rank; one result per rank."""
        return self.pool.send("run", self.role, [(method.__name__, arguments)] * len(self.pool))()

    def scatter(
        self, method: Callable[[Worker, list[Item], *Arguments], list[T]], items: list[Item], *arguments: *Arguments
    ) -> Pending[list[T]]:
        """Give each rank a slice of `items`; the results come back joined, in order."""
        pending = self.each(method, [items[own] for own in even_slices(len(items), len(self.pool))], *arguments)
        return lambda: list(itertools.chain(*pending()))
