"""The workers of one attempt at a run, as the watchdog knows them: what each was asked, and how it is."""

import itertools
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

# How long a node has to answer.
LOOK_TIMEOUT_S, EXAMINE_TIMEOUT_S = 2, 8
_CALLS_KEPT = 256


@dataclass
class WorkerStatus:
    """One process of a pool, with its children."""

    pool: str
    rank: int
    roles: list[str]
    phase: str | None  # Of the first call that it has not answered.
    processes: list[ProcessStatus]  # Its own comes first. Empty until it has started.
    has_died: bool
    is_cut_off: bool  # Its node does not answer, so the rest is old news.

    @property
    def name(self) -> str:
        return f"{self.pool} rank {self.rank}"

    @property
    def is_stopped(self) -> bool:
        return any(process.state == "stopped" for process in self.processes)


@dataclass
class MonitoredPool:
    crew: "MonitoredExecutor"
    name: str
    pool: Pool
    roles: list[str] = field(default_factory=list)
    calls: deque[tuple[int, str]] = field(default_factory=lambda: deque(maxlen=_CALLS_KEPT))  # Number and phase.
    vital: set[tuple[int, int]] = field(default_factory=set)  # Rank and pid of the children that a role lives in.

    def __len__(self) -> int:
        return len(self.pool)

    def send(self, action: str, role: str, arguments: Sequence[tuple[Any, ...]]) -> Pending[list[Any]]:
        if action == "create" and role in MODEL_ROLES:
            self.roles.append(role)
        phase = phase_of(role, arguments[0][0] if action == "run" else action)
        self.calls.append((self.calls[-1][0] + 1 if self.calls else 0, phase))
        pending = self._await(phase, lambda: self.pool.send(action, role, arguments))

        def results() -> list[Any]:
            answers = self._await(phase, pending)
            if action == "create":
                self.vital |= {(worker.rank, worker.pid) for worker in answers}
            return answers

        return results

    def cause_of_death(self, rank: int) -> str:
        return self.pool.cause_of_death(rank)

    def member(self, rank: int, processes: list[ProcessStatus], is_cut_off: bool) -> WorkerStatus:
        processes = sorted(processes, key=lambda process: process.kind != WORKER)
        # A reward's sandbox may die, and is replaced.
        needed = [own for own in processes if own.kind == WORKER or (rank, own.pid) in self.vital]
        processes = [own for own in processes if own in needed or own.state != "dead"]
        phase = dict(self.calls.copy()).get(processes[0].answers if processes else 0)
        has_died = any(process.state == "dead" for process in processes)
        return WorkerStatus(self.name, rank, self.roles, phase, processes, has_died, is_cut_off)

    def _await(self, phase: str, call: Pending[T]) -> T:
        if self.crew.has_ended:
            raise RunFailure("The watchdog has ended the workers.")
        if phase != BOOKKEEPING:
            self.crew.phase = phase
        progress.tick()
        try:
            return call()
        except CallFailure as failure:
            failure.pool, failure.phase = self.name, phase
            raise
        finally:
            progress.tick()


class MonitoredExecutor:
    """Stands in for an executor, and notes every call."""

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.pools: dict[str, MonitoredPool] = {}
        self.phase = phase_of("", "create")  # Of the call that the driver last sent or waited for.
        self.has_ended = False
        self.deaths: list[str] = []  # As they were noticed. One may bring on others.
        self._seen: dict[tuple[str, int], list[ProcessStatus]] = {}

    def devices_by_node(self, kind: str) -> list[int]:
        return self.executor.devices_by_node(kind)

    def model_pools(self, kind: str, shapes: dict[str, PoolShape], defaults: dict[str, str]) -> dict[str, Pool]:
        return {
            name: self._watch(name, pool) for name, pool in self.executor.model_pools(kind, shapes, defaults).items()
        }

    def reward_pool(self, count: int, gpus_each: float, shares_devices: bool) -> Pool:
        return self._watch("reward", self.executor.reward_pool(count, gpus_each, shares_devices))

    def share(self, value: T) -> ObjectRef[T]:
        progress.tick()
        return self.executor.share(value)

    def look(self) -> list[WorkerStatus]:
        return self._members(self._ask(node_probe.read, LOOK_TIMEOUT_S))

    def examine(self) -> list[WorkerStatus]:
        """With stacks. The stopped come last, since waking them lets the others move."""
        found = self._ask(node_probe.examine, EXAMINE_TIMEOUT_S, "running")
        # Only now: a death breaks the others' collectives, and they may report that before it is complete.
        readings = self._ask(node_probe.read, LOOK_TIMEOUT_S)
        if any(reading.state == "stopped" for reading in readings):
            found += self._ask(node_probe.examine, EXAMINE_TIMEOUT_S, "stopped")
        examined = {(own.pool, own.rank, own.pid): own for own in found}
        return self._members(
            [own if own.state == "dead" else examined.get((own.pool, own.rank, own.pid), own) for own in readings]
        )

    def end(self) -> None:
        """Every call that is under way then fails."""
        if not self.has_ended:
            self.has_ended = True
            self.executor.end_workers()

    def _ask(self, function: Any, timeout_s: float, *arguments: Any) -> list[ProcessStatus]:
        return list(itertools.chain(*self.executor.on_nodes(function, timeout_s, *arguments)))

    def _members(self, readings: list[ProcessStatus]) -> list[WorkerStatus]:
        fresh: dict[tuple[str, int], list[ProcessStatus]] = {}
        for reading in readings:
            fresh.setdefault((reading.pool, reading.rank), []).append(reading)
        self._seen |= fresh
        members = [
            pool.member(rank, self._seen.get((name, rank), []), (name, rank) in self._seen.keys() - fresh.keys())
            for name, pool in self.pools.copy().items()
            for rank in range(len(pool))
        ]
        self.deaths += [member.name for member in members if member.has_died and member.name not in self.deaths]
        return members

    def _watch(self, name: str, pool: Pool) -> Pool:
        self.pools[name] = watched = MonitoredPool(self, name, pool)
        watched.send("attach", name, [(self.executor.watch,)] * len(pool))()
        return watched
