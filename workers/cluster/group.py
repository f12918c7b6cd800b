"""Worker groups, through which the driver calls the ranks of a role, and the protocols that executors implement."""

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

# A remote call in progress. Calling it waits for the result, or raises the worker's error.
Pending = Callable[[], T]


def wait_for_all(*calls: Pending[Any]) -> None:
    """Waits for several calls at once, and raises as soon as any of them fails.

    It is for calls in different pools that depend on each other: after one has failed, the others may never return.
    """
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
    """The number of nodes in a pool, and the number of ranks on each."""

    nodes: int
    per_node: int

    @property
    def ranks(self) -> int:
        return self.nodes * self.per_node


class Pool(Protocol):
    """The driver's handle on a set of `WorkerProcess` objects, one for each rank. Neighbouring ranks share a node."""

    is_inline: bool  # Whether calls run in the driver's process. Then only the driver's main thread may send any.

    def __len__(self) -> int: ...

    def send(
        self, action: str, role: str, arguments: Sequence[tuple[Any, ...]], first_rank: int = 0
    ) -> Pending[list[Any]]:
        """Starts the `WorkerProcess` method `action` for a role, on one rank for each entry of `arguments`.

        The ranks are consecutive from `first_rank`. Each runs its calls in the order in which they were sent. Waiting
        for the results raises as soon as any rank fails, since the others may be waiting for that one.
        """

    def cause_of_death(self, rank: int) -> str:
        """Returns what the executor knows about why a rank's process died, or an empty string."""


class WorkerLauncher(Protocol):
    """The part of an executor that the roles use."""

    def devices_by_node(self, kind: str) -> list[int]:
        """Returns the number of devices of this kind on each node."""

    def model_pools(self, kind: str, shapes: dict[str, PoolShape], defaults: dict[str, str]) -> dict[str, Pool]:
        """Starts one pool for each entry of `shapes`, with one device for each rank.

        `defaults` are environment variables for the ranks. A variable that the user has set keeps its value.
        """

    def reward_pool(self, count: int, gpus_each: float, shares_devices: bool, name: str = "reward") -> Pool:
        """Starts `count` workers for rewards or environments, which messages call by `name`.

        With `shares_devices`, they see the actor's devices, one each, round-robin.
        """

    def share(self, value: T) -> ObjectRef[T]:
        """Puts a value in the object store, and returns a reference that any worker can fetch."""


class Executor(WorkerLauncher, Protocol):
    """Starts, inspects and ends worker processes."""

    session_id: str  # Names the folder, on each node, that holds the current workers' heartbeats.

    def on_nodes(self, function: Callable[..., T], timeout_s: float, *arguments: Any) -> list[T]:
        """Calls `function(session_id, *arguments)` on each node that has workers, and returns the results.

        The call runs outside the workers. A node that does not answer within `timeout_s` is left out.
        """

    def end_workers(self) -> None:
        """Kills all workers, frozen ones included, and their children.

        Any thread may call it. Calls in progress then fail.
        """

    def release(self) -> None:
        """Frees the workers' resources, so that new workers can be started."""


class WorkerGroup(Generic[Worker]):
    """The workers of one role, one in each process of a pool. Creating the group starts to construct them."""

    def __init__(self, role: str, pool: Pool, factory: Callable[..., Worker], *arguments: Any) -> None:
        self.role = role
        self.pool = pool
        self.wait_until_started: Pending[list[WorkerInfo]] = pool.send(
            "create", role, [(factory, arguments)] * len(pool)
        )

    def each(
        self, method: Callable[[Worker, Item, *Arguments], T], items: Sequence[Item], *arguments: *Arguments
    ) -> Pending[list[T]]:
        """Starts `method` on each rank with that rank's entry of `items`. There is one result per rank."""
        assert len(items) == len(self.pool)
        return self.pool.send("run", self.role, [(method.__name__, (item, *arguments)) for item in items])

    def on_ranks(
        self, ranks: range, method: Callable[[Worker, *Arguments], T], *arguments: *Arguments
    ) -> Pending[list[T]]:
        """Starts the same call on some consecutive ranks. There is one result for each of them."""
        return self.pool.send("run", self.role, [(method.__name__, arguments)] * len(ranks), ranks.start)

    def broadcast(self, method: Callable[[Worker, *Arguments], T], *arguments: *Arguments) -> list[T]:
        """Runs the same call on every rank, waits, and returns one result per rank."""
        return self.pool.send("run", self.role, [(method.__name__, arguments)] * len(self.pool))()

    def scatter(
        self, method: Callable[[Worker, list[Item], *Arguments], list[T]], items: list[Item], *arguments: *Arguments
    ) -> Pending[list[T]]:
        """Starts `method` on each rank with an even slice of `items`. The results are concatenated in order."""
        pending = self.each(method, [items[part] for part in even_slices(len(items), len(self.pool))], *arguments)
        return lambda: list(itertools.chain(*pending()))
