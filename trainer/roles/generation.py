"""One batch's generation, which hands groups to the replicas as they have room and collects them as they finish."""

import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from workers.batch import Group, Prompt
from workers.buckets import even_slices
from workers.cluster.group import Pending, WorkerGroup
from workers.rollout.engine import Engine, SamplingParams
from workers.rollout.requests import RequestResult

OnGroup = Callable[[int, Group], None]  # It is given a finished group, and the index of its prompt.
OnProgress = Callable[[int, int], None]  # It is given the number of finished groups, and the number in all.


class Generation:
    """Generates `sampling.n` responses to each prompt. A thread drives each replica, so the caller may go on.

    Each replica starts on an even slice of the prompts. That keeps a prompt near its pixels, and on the rank that has
    its features if it is generated again. A replica that runs out takes prompts from the end of the longest slice.
    """

    def __init__(
        self,
        workers: WorkerGroup[Any],
        replica_size: int,
        prompts: list[Prompt],
        sampling: SamplingParams,
        limit: float,
        on_group: OnGroup,
    ) -> None:
        """Starts generating. A replica gets another group while it has fewer than `limit` unfinished responses."""
        self.workers, self.replica_size = workers, replica_size
        self.prompts = [replace(prompt, experts=None) for prompt in prompts]
        self.sampling, self.limit, self.on_group = sampling, limit, on_group
        replicas = range(len(workers.pool) // replica_size)
        self._waiting = [deque(range(len(prompts))[part]) for part in even_slices(len(prompts), len(replicas))]
        self._unfinished = [0 for _ in replicas]  # The responses that each replica has been given and not returned.
        self._lock = threading.Lock()  # It guards `_waiting`.
        self._results: list[dict[int, RequestResult]] = [{} for _ in prompts]
        self._groups: dict[int, Group] = {}
        # A thread puts None here after each call, True when it is done, and any error.
        self._events: queue.SimpleQueue[Exception | bool | None] = queue.SimpleQueue()
        self._error: Exception | None = None
        first_groups = [self._take(replica, steals=False) for replica in replicas]
        drivers = [self._drive(replica, self._send(replica, own)) for replica, own in enumerate(first_groups) if own]
        self._progress = itertools.chain(*drivers) if workers.pool.is_inline else self._in_threads(drivers)

    def wait(self, on_progress: OnProgress = lambda *_: None) -> list[Group]:
        """Returns the groups in the prompts' order, once no call is under way. Raises as soon as any replica fails."""
        for _ in self._progress:
            on_progress(len(self._groups), len(self.prompts))
        return [self._groups[index] for index in range(len(self.prompts))]

    def _drive(self, replica: int, first_call: Pending[list[list[RequestResult]]]) -> Iterator[None]:
        """Keeps one call queued behind the replica's running one, so that it never waits. Yields after each call."""
        call: Pending[list[list[RequestResult]]] | None = first_call
        while call and not self._error:
            groups = self._take(replica, steals=True)
            following = self._send(replica, groups) if self._unfinished[replica] else None
            for result in itertools.chain(*call()):
                self._unfinished[replica] -= 1
                self._record(result)
            call = following
            yield

    def _take(self, replica: int, steals: bool) -> list[int]:
        """Returns the indices of as many waiting prompts as the replica has room for."""
        taken = []
        with self._lock:
            own = self._waiting[replica]
            while self._unfinished[replica] < self.limit:
                if own:
                    taken.append(own.popleft())
                elif steals and (longest := max(self._waiting, key=len)):
                    taken.append(longest.pop())
                else:
                    break
                self._unfinished[replica] += self.sampling.n
        return taken

    def _send(self, replica: int, indices: list[int]) -> Pending[list[list[RequestResult]]]:
        groups = [self.sampling.group_request(self.prompts[index], index * self.sampling.n) for index in indices]
        ranks = range(replica * self.replica_size, (replica + 1) * self.replica_size)
        return self.workers.on_ranks(ranks, Engine.advance, groups, any(self._waiting))

    def _record(self, result: RequestResult) -> None:
        index, sample = divmod(result.id, self.sampling.n)
        results = self._results[index]
        results[sample] = replace(result, prompt_experts=None) if sample else result
        if len(results) == self.sampling.n:
            prompt = replace(self.prompts[index], experts=results[0].prompt_experts)
            self._groups[index] = Group(prompt, tuple(results[sample].response for sample in sorted(results)))
            self.on_group(index, self._groups[index])

    def _in_threads(self, drivers: list[Iterator[None]]) -> Iterator[None]:
        """Runs each driver in a thread, and returns an iterator that yields as they do, and raises the first error."""

        def run(driver: Iterator[None]) -> None:
            try:
                for _ in driver:
                    self._events.put(None)
                self._events.put(True)
            except Exception as error:
                self._events.put(error)
                self._error = error  # It is set second, so that no thread is done before the error is in the queue.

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
