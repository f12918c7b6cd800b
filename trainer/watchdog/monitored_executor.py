"""Wraps an executor to record each call to the workers, so that the watchdog knows what each one is doing."""

import itertools
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from conf.errors import RunFailure
from trainer.watchdog.phases import BOOKKEEPING, MODEL_ROLES, phase_of
from workers.cluster.group import Executor, ObjectRef, Pending, Pool, PoolShape, T
from workers.cluster.worker_process import CallFailure
from workers.liveness import node_probe, progress
from workers.liveness.heartbeat import WORKER
from workers.liveness.node_probe import ProcessStatus

# A node has this long to answer a probe.
POLL_TIMEOUT_S, EXAMINE_TIMEOUT_S = 2, 8
_CALLS_KEPT = 256


@dataclass
class WorkerStatus:
    """The state of one worker process of a pool, and of its children."""

    pool: str
    rank: int
    roles: list[str]
    phase: str | None  # The phase of its oldest unfinished call. None if it is idle.
    processes: list[ProcessStatus]  # The worker comes first, then its children. Empty until it has started.
    has_died: bool
    is_cut_off: bool  # Its node does not answer, so the other fields are out of date.

    @property
    def name(self) -> str:
        return f"{self.pool} rank {self.rank}"

    @property
    def is_stopped(self) -> bool:
        return any(process.state == "stopped" for process in self.processes)


@dataclass
class MonitoredPool:
    """A pool that records the phase of each call that it sends."""

    executor: "MonitoredExecutor"
    name: str
    pool: Pool
    roles: list[str] = field(default_factory=list)
    # The rank and the pid of each process that a role runs in, such as an engine's. Its death is the worker's.
    essential_pids: set[tuple[int, int]] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.is_inline = self.pool.is_inline
        # For each rank, the sequence number and the phase of each recent call.
        self._calls = [deque[tuple[int, str]](maxlen=_CALLS_KEPT) for _ in range(len(self.pool))]
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self.pool)

    def send(
        self, action: str, role: str, arguments: Sequence[tuple[Any, ...]], first_rank: int = 0
    ) -> Pending[list[Any]]:
        if action == "create" and role in MODEL_ROLES:
            self.roles.append(role)
        phase = phase_of(role, arguments[0][0] if action == "run" else action)
        with self._lock:
            for calls in self._calls[first_rank : first_rank + len(arguments)]:
                calls.append((calls[-1][0] + 1 if calls else 0, phase))
        pending = self._tracked(phase, lambda: self.pool.send(action, role, arguments, first_rank))

        def results() -> list[Any]:
            answers = self._tracked(phase, pending)
            if action == "create":
                self.essential_pids |= {(worker.rank, worker.pid) for worker in answers}
            return answers

        return results

    def cause_of_death(self, rank: int) -> str:
        return self.pool.cause_of_death(rank)

    def worker_status(self, rank: int, processes: list[ProcessStatus], is_cut_off: bool) -> WorkerStatus:
        """Combines the statuses of a rank's processes with the record of the calls that were sent to it."""
        processes = sorted(processes, key=lambda process: process.kind != WORKER)
        # A reward's sandbox may die, and is replaced.
        needed = [
            process for process in processes if process.kind == WORKER or (rank, process.pid) in self.essential_pids
        ]
        processes = [process for process in processes if process in needed or process.state != "dead"]
        phase = dict(self._calls[rank].copy()).get(processes[0].finished_calls if processes else 0)
        has_died = any(process.state == "dead" for process in processes)
        return WorkerStatus(self.name, rank, self.roles, phase, processes, has_died, is_cut_off)

    def _tracked(self, phase: str, call: Pending[T]) -> T:
        """Runs `call` as the driver's current phase, and labels a `CallFailure` with this pool and that phase."""
        if self.executor.has_ended:
            raise RunFailure("The watchdog has ended the workers.")
        if phase != BOOKKEEPING and threading.current_thread() is self.executor.driver_thread:
            self.executor.phase = phase
        progress.tick()
        try:
            return call()
        except CallFailure as failure:
            failure.pool, failure.phase = self.name, phase
            raise
        finally:
            progress.tick()


class MonitoredExecutor:
    """An executor's wrapper for one attempt at a run. It records every call, and reports the workers' statuses."""

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.pools: dict[str, MonitoredPool] = {}
        self.phase = phase_of("", "create")  # The phase of the call that the driver last sent or waited for.
        self.driver_thread = threading.current_thread()  # Other threads' calls run in the background.
        self.has_ended = False
        self.deaths: list[str] = []  # Dead workers' names in the order noticed, since one death may cause others.
        self._seen: dict[tuple[str, int], list[ProcessStatus]] = {}

    def devices_by_node(self, kind: str) -> list[int]:
        return self.executor.devices_by_node(kind)

    def model_pools(self, kind: str, shapes: dict[str, PoolShape], defaults: dict[str, str]) -> dict[str, Pool]:
        return {
            name: self._monitor(name, pool) for name, pool in self.executor.model_pools(kind, shapes, defaults).items()
        }

    def reward_pool(self, count: int, gpus_each: float, shares_devices: bool, name: str = "reward") -> Pool:
        pool = self.executor.reward_pool(count, gpus_each, shares_devices, name)
        # An inline executor has one pool for both.
        return next((own for own in self.pools.values() if own.pool is pool), None) or self._monitor(name, pool)

    def share(self, value: T) -> ObjectRef[T]:
        progress.tick()
        return self.executor.share(value)

    def poll(self) -> list[WorkerStatus]:
        """Returns every worker's status, without stacks, and adds newly dead workers to `deaths`."""
        return self._worker_statuses(self._probe_nodes(node_probe.read, POLL_TIMEOUT_S))

    def examine(self) -> list[WorkerStatus]:
        """Returns every worker's status, with its Python stack.

        A process that was suspended, as by SIGSTOP, must be resumed to give its stack. That is done last, because
        it would unblock the ranks that wait for it, and their stacks would no longer show the stall.
        """
        found = self._probe_nodes(node_probe.examine, EXAMINE_TIMEOUT_S, "running")
        # The states are read after the stacks: other ranks may report a broken collective before the process that
        # broke it has finished dying.
        processes = self._probe_nodes(node_probe.read, POLL_TIMEOUT_S)
        if any(process.state == "stopped" for process in processes):
            found += self._probe_nodes(node_probe.examine, EXAMINE_TIMEOUT_S, "stopped")
        examined = {(process.pool, process.rank, process.pid): process for process in found}
        for index, process in enumerate(processes):
            if process.state != "dead":
                processes[index] = examined.get((process.pool, process.rank, process.pid), process)
        return self._worker_statuses(processes)

    def end(self) -> None:
        """Kills the workers, once. Every call in progress then fails."""
        if not self.has_ended:
            self.has_ended = True
            self.executor.end_workers()

    def _probe_nodes(self, function: Any, timeout_s: float, *arguments: Any) -> list[ProcessStatus]:
        return list(itertools.chain(*self.executor.on_nodes(function, timeout_s, *arguments)))

    def _worker_statuses(self, processes: list[ProcessStatus]) -> list[WorkerStatus]:
        fresh: dict[tuple[str, int], list[ProcessStatus]] = {}
        for process in processes:
            fresh.setdefault((process.pool, process.rank), []).append(process)
        self._seen |= fresh
        cut_off = self._seen.keys() - fresh.keys()
        workers = [
            pool.worker_status(rank, self._seen.get((name, rank), []), (name, rank) in cut_off)
            for name, pool in self.pools.copy().items()
            for rank in range(len(pool))
        ]
        self.deaths += [worker.name for worker in workers if worker.has_died and worker.name not in self.deaths]
        return workers

    def _monitor(self, name: str, pool: Pool) -> Pool:
        self.pools[name] = monitored = MonitoredPool(self, name, pool)
        monitored.send("attach", name, [(self.executor.session_id,)] * len(pool))()
        return monitored
