"""The driver's handle on the environment workers."""

import itertools
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from trainer.data.media import read_into_memory
from trainer.data.rows import Row
from trainer.episodes.calls import Answer, Call, End, EpisodeInput, Replay, Reset, SampledTurn, Step
from trainer.episodes.progress import GroupProgress
from trainer.episodes.worker import EnvironmentWorker
from trainer.job import Job
from workers.batch import Prompt
from workers.cluster.group import WorkerGroup, WorkerLauncher
from workers.object_ref import ObjectRef
from workers.rollout.engine import SamplingParams

ROLE = "environment"


class EnvironmentGroup:
    """Sends calls to the environments, from any thread. All episodes of a group go to one worker."""

    def __init__(self, job: Job, executor: WorkerLauncher) -> None:
        """Starts to construct the workers."""
        rollout = job.config.actor_rollout_ref.rollout
        assert job.environment and job.encoder.agents
        self.config, self.info, self.agents = rollout.multi_turn, job.environment, job.encoder.agents
        self.longest_prompt, self.share = job.longest_prompt, executor.share
        pool = executor.reward_pool(min(rollout.agent.num_workers, self.config.max_concurrent), 0, False, ROLE)
        limit = self.config.max_concurrent // len(pool)
        arguments = job.make_encoder, self.config, limit, job.config.generate.writes_conversations
        self.workers = WorkerGroup(ROLE, pool, EnvironmentWorker, *arguments)
        self._callers: Sequence[EnvironmentWorker | _RemoteCalls]
        if pool.is_inline:  # Only the main thread may use an inline pool.
            self._callers = self.workers.broadcast(EnvironmentWorker.in_this_process)
        else:
            self._callers = [_RemoteCalls(self.workers, rank) for rank in range(len(pool))]

    def new_group(self, row: Row, prompt: Prompt, sampling: SamplingParams) -> GroupProgress:
        """Returns a group that has not begun: of episodes, unless the row asks for single replies."""
        if not self.agents.is_episode(row):
            return GroupProgress(prompt, sampling)
        return GroupProgress(prompt, sampling, row, self.config, self.info.has_reset)

    def reset(self, group: GroupProgress) -> Future[tuple[Prompt | None, list[Answer]]]:
        episodes = [episode.id for episode in group.episodes]
        return self._start(group, Reset(self._source(group), episodes, self.longest_prompt))

    def step(self, group: GroupProgress, index: int, turn: SampledTurn) -> Future[Answer]:
        return self._start(group, Step(self._source(group), group.episodes[index].id, turn))

    def replay(self, group: GroupProgress, index: int) -> Future[bool]:
        """Gives a new environment the turns of an episode from a checkpoint. The result says if it answered alike."""
        episode = group.episodes[index]
        return self._start(group, Replay(self._source(group), episode.id, episode.reset, episode.past_turns()))

    def end(self, group: GroupProgress, index: int) -> Future[None]:
        return self._start(group, End(group.episodes[index].id))

    def close(self) -> None:
        self.workers.broadcast(EnvironmentWorker.close)

    def _start(self, group: GroupProgress, call: Call) -> Future[Any]:
        number = group.episodes[0].id // len(group.episodes)
        return self._callers[number % len(self._callers)].start(call)

    def _source(self, group: GroupProgress) -> ObjectRef[EpisodeInput]:
        if not group.source:
            assert group.row
            row = replace(group.row, images=list(map(read_into_memory, group.row.images)))
            group.source = self.share(EpisodeInput(row, group.prompt.token_ids.tolist(), group.sampling.step))
        return group.source


class _RemoteCalls:
    """Runs many calls at once on a worker that takes one at a time: a thread trades new calls for results."""

    def __init__(self, workers: WorkerGroup[EnvironmentWorker], rank: int) -> None:
        self.workers, self.ranks = workers, range(rank, rank + 1)
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._new: dict[int, Call] = {}
        self._futures: dict[int, Future[Any]] = {}  # The thread runs while there are any.

    def start(self, call: Call) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if not self._futures:
                threading.Thread(target=self._exchange, name="environments", daemon=True).start()
            number = next(self._numbers)
            self._new[number], self._futures[number] = call, future
        return future

    def _exchange(self) -> None:
        is_busy = True
        while is_busy:
            with self._lock:
                calls, self._new = self._new, {}
            try:
                (results,) = self.workers.on_ranks(self.ranks, EnvironmentWorker.exchange, calls)()
            except Exception as error:
                with self._lock:
                    failed, self._futures, self._new = self._futures, {}, {}
                for future in failed.values():
                    future.set_exception(error)
                return
            with self._lock:
                ended = [(self._futures.pop(number), result) for number, result in results.items()]
                is_busy = bool(self._futures)
            for future, result in ended:
                future.set_result(result)
