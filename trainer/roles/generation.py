"""One batch's generation, which hands groups to the replicas as they have room and collects them as they finish."""

import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from trainer.episodes.progress import GroupProgress
from trainer.roles.environment_group import EnvironmentGroup
from trainer.roles.replica_driver import Pacing, ReplicaDriver
from workers.batch import Group
from workers.buckets import even_slices
from workers.cluster.group import WorkerGroup

OnGroup = Callable[[int, Group], None]  # It is given a finished group, and its index.
OnProgress = Callable[[int, int], None]  # It is given the number of finished groups, and the number in all.


class Generation:
    """Continues groups as far as their episodes may go. A thread drives each replica, so the caller may go on.

    Each replica starts on an even slice of the groups. That keeps a prompt near its pixels, and on the rank that has
    its features if it is generated again. A replica that runs out takes groups from the end of the longest slice.
    """

    def __init__(
        self,
        workers: WorkerGroup[Any],
        replica_size: int,
        groups: list[GroupProgress],
        pacing: Pacing,
        on_group: OnGroup,
        environments: EnvironmentGroup | None = None,
    ) -> None:
        """Starts generating."""
        self.groups, self.on_group = groups, on_group
        self.is_stopping = self.has_failed = False
        count = len(workers.pool) // replica_size
        runnable = [index for index, group in enumerate(groups) if any(own.can_run for own in group.episodes)]
        if pacing.is_interruptible:  # The oldest groups are needed first, so every replica starts on those.
            self._waiting = [deque(runnable[replica::count]) for replica in range(count)]
        else:
            self._waiting = [deque(runnable[part]) for part in even_slices(len(runnable), count)]
        self._lock = threading.Lock()  # It guards `_waiting`.
        self._finished = [index for index, group in enumerate(groups) if group.is_complete]
        # A thread puts None here after each call, True when it is done, and any error.
        self._events: queue.SimpleQueue[Exception | bool | None] = queue.SimpleQueue()
        replicas = (range(first, first + replica_size) for first in range(0, len(workers.pool), replica_size))
        drivers = [ReplicaDriver(self, workers, ranks, pacing, environments) for ranks in replicas]
        runs = [run for driver in drivers if (run := driver.start())]
        self._progress = itertools.chain(*runs) if workers.pool.is_inline else self._in_threads(runs)

    def wait(self, on_progress: OnProgress = lambda *_: None, until: Callable[[], bool] = lambda: False) -> list[Group]:
        """Returns the complete groups in order, once no call is under way. Raises as soon as any replica fails.

        Once `until` holds, the running requests are aborted. Their episodes keep the tokens that they have.
        """
        self.is_stopping = self.is_stopping or until()
        for _ in self._progress:
            on_progress(len(self._finished), len(self.groups))
            self.is_stopping = self.is_stopping or until()
        return [self.groups[index].group for index in sorted(self._finished)]

    @property
    def has_waiting(self) -> bool:
        return any(self._waiting)

    def take(self, replica: int, steals: bool) -> int | None:
        with self._lock:
            if own := self._waiting[replica]:
                return own.popleft()
            longest = max(self._waiting, key=len)
            return longest.pop() if steals and longest else None

    def finish(self, index: int) -> None:
        self._finished.append(index)
        self.on_group(index, self.groups[index].group)

    def _in_threads(self, drivers: list[Iterator[None]]) -> Iterator[None]:
        """Runs each driver in a thread, and returns an iterator that yields as they do, and raises the first error."""

        def run(driver: Iterator[None]) -> None:
            try:
                for _ in driver:
                    self._events.put(None)
                self._events.put(True)
            except Exception as error:
                self._events.put(error)
                self.has_failed = True  # It is set second, so that no thread is done before the error is in the queue.

        def follow() -> Iterator[None]:
            done = 0
            while done < len(drivers):
                if isinstance(event := self._events.get(), Exception):
                    raise event
                done += bool(event)
                yield

        for driver in drivers:
            threading.Thread(target=run, args=(driver,), name="generation", daemon=True).start()
        return follow()
