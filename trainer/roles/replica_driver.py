"""Keeps one replica of the engine busy, and passes its episodes between it and their environments."""

import functools
import itertools
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from trainer.episodes.calls import Answer
from trainer.episodes.progress import GroupProgress
from trainer.roles.environment_group import EnvironmentGroup
from workers.batch import Prompt
from workers.cluster.group import Pending, WorkerGroup
from workers.liveness import progress
from workers.rollout.engine import Engine
from workers.rollout.requests import GroupRequest, RequestResult

EngineCall = Pending[list[list[RequestResult]]]

_WAKE_EVERY_S = 0.1


@dataclass(frozen=True)
class Pacing:
    """How a replica is given its work."""

    limit: float  # It gets another group while it has fewer requests than this.
    # Episodes go on only when all of the replica's have been answered, so that no batch depends on timing.
    in_rounds: bool = False
    is_interruptible: bool = False  # The engine's calls stay short, so that it can be stopped soon.


class Batch(Protocol):
    """The groups that the replicas share."""

    groups: list[GroupProgress]
    is_stopping: bool
    has_failed: bool

    @property
    def has_waiting(self) -> bool: ...

    def take(self, replica: int, steals: bool) -> int | None:
        """Returns the index of a group that no replica has had, if there is one."""

    def finish(self, index: int) -> None:
        """Is told that a group is complete."""


class ReplicaDriver:
    """Drives the groups that one replica takes. An episode is known by its requests' id, the same in each turn."""

    def __init__(
        self,
        batch: Batch,
        workers: WorkerGroup[Any],
        ranks: range,
        pacing: Pacing,
        environments: EnvironmentGroup | None,
    ) -> None:
        """Takes the replica's first groups."""
        self.batch, self.workers, self.ranks, self.pacing = batch, workers, ranks, pacing
        self.environments = environments
        self._stride = max((len(group.episodes) for group in batch.groups), default=1)
        self._ready: list[int] = []  # The episodes that need the engine next.
        self._running: set[int] = set()  # Those that the engine has.
        self._asking = 0  # The number of episodes that their environments have.
        self._paused: set[int] = set()  # Those whose cache the engine may have kept.
        self._to_forget: list[int] = []
        self._answers: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()  # Each records one answer.
        self._take_groups(steals=False)

    def start(self) -> Iterator[None] | None:
        """Sends the first groups. Returns an iterator that does the rest, or None if the replica got no group."""
        call = self._send()
        return self._run(call) if call or self._asking else None

    def _run(self, call: EngineCall | None) -> Iterator[None]:
        """Goes on until no episode can run, or until the batch stops. Yields after each call to the engine."""
        while not self.batch.has_failed:
            if call and self.workers.pool.is_inline:  # It has ended already, so its turns need not wait for the next.
                self._record(call)
                call = None
                yield
            self._take_answers()
            following = None
            if not self.batch.is_stopping:
                self._take_groups(steals=True)
                following = self._send()  # It is queued behind the running call, so that the engine never waits.
            if call:
                self._record(call)
            elif not following and self._running:
                self._record(self.workers.on_ranks(self.ranks, Engine.abort, sorted(self._running)))
            elif not following and self._asking:
                self._take_answers(timeout_s=_WAKE_EVERY_S)
            elif not following:
                break
            call = following
            yield
        if self._paused and not self.batch.has_failed:
            self.workers.on_ranks(self.ranks, Engine.forget, sorted(self._paused))()

    def _take_groups(self, steals: bool) -> None:
        while self._has_room and (index := self.batch.take(self.ranks.start // len(self.ranks), steals)) is not None:
            self._begin(index)

    def _send(self) -> EngineCall | None:
        """Sends the episodes that are ready. Returns None if the engine then has none."""
        ready: list[int] = []
        if not (self.pacing.in_rounds and (self._running or self._asking)):
            ready, self._ready = self._ready, []
        self._running.update(ready)
        if not self._running:
            return None
        forgetting = None
        if self._to_forget and (ready or not self.pacing.in_rounds):
            ended, self._to_forget = sorted(self._to_forget), []
            self._paused.difference_update(ended)
            forgetting = self.workers.on_ranks(self.ranks, Engine.forget, ended)
        by_group = itertools.groupby(sorted(ready) if self.environments else ready, lambda id_: id_ // self._stride)
        groups = list(itertools.starmap(self._group_request, by_group))
        may_get_more = bool(self.environments) and not self.pacing.in_rounds
        returns_soon = self.batch.has_waiting or may_get_more or self.pacing.is_interruptible
        call = self.workers.on_ranks(self.ranks, Engine.advance, groups, returns_soon)
        return (lambda: (forgetting(), call())[1]) if forgetting else call

    @property
    def _has_room(self) -> bool:
        """Whether to take another group. Episodes that wait for their environments leave room, up to a point."""
        in_engine, may_ask = len(self._running) + len(self._ready), 0
        if self.environments:
            may_ask = self.environments.config.max_concurrent
        return in_engine + max(0, self._asking - may_ask) < self.pacing.limit

    def _group_request(self, index: int, ids: Iterator[int]) -> GroupRequest:
        group = self.batch.groups[index]
        requests = tuple(group.request(id_ % self._stride, id_) for id_ in ids)
        return GroupRequest(group.prompt, requests, group.sampling.distribution)

    def _begin(self, index: int) -> None:
        group = self.batch.groups[index]

        def after_reset(result: tuple[Prompt | None, list[Answer]]) -> None:
            group.add_reset(*result)
            self._begin(index)

        if group.needs_reset and self.environments:
            self._await(self.environments.reset(group), after_reset, len(group.episodes))
        else:
            runnable = (number for number, episode in enumerate(group.episodes) if episode.can_run)
            self._ready += [index * self._stride + number for number in runnable]

    def _record(self, call: EngineCall) -> None:
        for result in itertools.chain(*call()):
            self._running.remove(result.id)
            index, number = divmod(result.id, self._stride)
            group = self.batch.groups[index]
            if group.limits:
                self._paused.add(result.id)
            if (turn := group.add_result(number, result)) and self.environments:
                self._await(self.environments.step(group, number, turn), functools.partial(self._answered, result.id))
            else:
                self._go_on(result.id)

    def _answered(self, id_: int, answer: Answer) -> None:
        index, number = divmod(id_, self._stride)
        self.batch.groups[index].add_answer(number, answer)
        self._go_on(id_)

    def _go_on(self, id_: int) -> None:
        """Queues an episode's next request. If it has none in this step, frees what it holds."""
        index, number = divmod(id_, self._stride)
        group = self.batch.groups[index]
        episode = group.episodes[number]
        if episode.can_run:
            self._ready.append(id_)
            return
        if group.limits and self.environments:
            self._to_forget.append(id_)
            if episode.is_done:
                self._await(self.environments.end(group, number), lambda _: None)
        if episode.is_done and group.is_complete:
            self.batch.finish(index)

    def _await(self, future: Future[Any], record: Callable[[Any], None], episodes: int = 1) -> None:
        """Has this driver's own thread call `record` with the future's result."""

        def take() -> None:
            self._asking -= episodes
            record(future.result())

        self._asking += episodes
        future.add_done_callback(lambda _: self._answers.put(take))

    def _take_answers(self, timeout_s: float = 0.0) -> None:
        """Records the answers that have come. If there are none, it waits this long for one."""
        try:
            take = self._answers.get(timeout=timeout_s)
        except queue.Empty:
            if timeout_s:
                progress.tick()  # An environment has a time limit of its own.
            return
        take()
        for _ in range(self._answers.qsize()):
            self._answers.get()()
