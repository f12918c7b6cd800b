"""Runs episodes' environments and tools in child processes, so that a hang or a death costs only one episode.

It guards against accidents, and is no security boundary.
"""

import threading
from dataclasses import dataclass

from conf.episode_schema import MultiTurnConfig
from workers.environments.messages import EnvironmentInfo, EpisodeRow, Message, ModelTurn, StepResult
from workers.environments.processes import EpisodeProcess, ProcessPool
from workers.environments.runner import Request
from workers.turn import Failure


@dataclass
class _Episode:
    """What is kept of an episode between two calls."""

    process: EpisodeProcess | None = None  # The process that holds its environment.
    state: bytes | None = None  # What its tools need of earlier turns. Only the children unpickle it.
    lost: Failure | None = None  # How its process ended. A new one would start the episode again, unnoticed.


class Sandbox:
    """Answers the turns of episodes. Calls block, and may come from many threads, but one at a time for an episode."""

    info: EnvironmentInfo

    def __init__(self, config: MultiTurnConfig) -> None:
        self._pool = ProcessPool(config)
        self.info = self._pool.info
        self._keeps_process = bool(config.environment)
        self._episodes: dict[int, _Episode] = {}
        self._lock = threading.Lock()

    def reset(self, episode: int, row: EpisodeRow) -> tuple[Message, ...] | Failure:
        """Starts an episode whose environment `has_reset`, and returns its whole prompt."""
        answer = self._call(episode, row, None)
        assert not isinstance(answer, StepResult)
        return answer

    def step(self, episode: int, row: EpisodeRow, turn: ModelTurn) -> StepResult | Failure:
        """Answers a turn. The answer to the last turn is always `done`."""
        answer = self._call(episode, row, turn)
        assert not isinstance(answer, tuple)
        return answer

    def end(self, episode: int) -> None:
        """Closes an episode's environment, and frees its process. An unknown episode is ignored."""
        with self._lock:
            record = self._episodes.pop(episode, None)
        if record and record.process:
            self._pool.ask(record.process, None)
            self._pool.give_back(record.process)

    def close(self) -> None:
        """Ends all processes. Calls that are under way, and later ones, fail."""
        self._pool.close()

    def _call(
        self, episode: int, row: EpisodeRow, turn: ModelTurn | None
    ) -> tuple[Message, ...] | StepResult | Failure:
        with self._lock:
            record = self._episodes.setdefault(episode, _Episode())
        if record.lost:
            return record.lost
        is_open = record.process is not None
        process = record.process or self._pool.take(row.decode_image.__module__)
        if isinstance(process, Failure):
            record.lost = process
            return process
        reply = self._pool.ask(process, Request(None if is_open else row, turn, record.state))
        if isinstance(reply, Failure):
            record.process, record.lost = None, reply
            return reply
        record.state = reply.state
        if self._keeps_process:
            record.process = process
        else:
            self._pool.give_back(process)
        return reply.answer
