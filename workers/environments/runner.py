"""Runs in each forked process: calls the user's code for one episode at a time, and checks its answers."""

import contextlib
import json
import pickle
import sys
import traceback
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path

from conf.episode_schema import KEY
from conf.errors import ConfigError, ResourceUnavailable
from workers.environments.answers import InvalidAnswer
from workers.environments.messages import EnvironmentInfo, EpisodeRow, Message, ModelTurn, StepResult
from workers.environments.protocol import USER_ERRORS, Adapter, Episode
from workers.reward.results import read_error
from workers.turn import Failure
from workers.user_code import describe_error

Answer = tuple[Message, ...] | StepResult | Failure


@dataclass(frozen=True)
class Request:
    """A reset or a turn. In its place, None closes the episode."""

    row: EpisodeRow | None  # None if the process holds the episode already.
    turn: ModelTurn | None  # None for a reset.
    state: bytes | None


@dataclass(frozen=True)
class Reply:
    answer: Answer
    state: bytes | None = None  # It comes back with the episode's next request, which another process may get.


class Runner:
    """Answers the requests on one process's connection."""

    def __init__(self, adapter: Adapter, max_observation_mb: float) -> None:
        self.adapter, self.max_observation_mb = adapter, max_observation_mb
        self.episode: Episode | Failure | None = None

    def serve(self, connection: Connection) -> None:
        """The first request is the environment's info, or None to find it."""
        with contextlib.suppress(EOFError, ConnectionError):
            connection.send(self._prepare(connection.recv()))
            while True:
                reply = None
                if request := connection.recv():
                    reply = self._answer(request)
                else:
                    self._close()
                sys.stdout.flush()
                connection.send(reply)

    def _prepare(self, info: EnvironmentInfo | None) -> EnvironmentInfo | ConfigError:
        try:
            self.adapter.prepare()
            self.adapter.info = info or self.adapter.describe()
        except ConfigError as error:
            return (ResourceUnavailable if isinstance(error, ResourceUnavailable) else ConfigError)(str(error))
        except USER_ERRORS as error:
            frames = traceback.extract_tb(error.__traceback__)
            frame = next((frame for frame in frames[::-1] if Path(frame.filename).is_file()), frames[-1])
            kind = ResourceUnavailable if isinstance(error, ImportError | OSError) else ConfigError
            return kind(
                f"Cannot construct the environment or a tool: {describe_error(error)} "
                f"({frame.filename}, line {frame.lineno})."
            )
        return self.adapter.info

    def _answer(self, request: Request) -> Reply:
        try:
            if request.row:
                self.episode = None
                self.episode = self.adapter.start(request.row, request.state and pickle.loads(request.state))
            if not isinstance(self.episode, Episode):
                return Reply(self.episode or Failure("exception", "Its environment was never constructed."))
            if request.turn is None:
                prompt = self.episode.reset()
                self._check_size(StepResult(prompt))
                return Reply(prompt)
            result = _ended_if_last(self.episode.step(request.turn), request.turn)
            self._check_size(result)
            return Reply(result, None if result.done else _pickled(self.episode.state))
        except InvalidAnswer as error:
            failure = Failure("invalid", _encodable(str(error)))
        except USER_ERRORS as error:
            read = read_error(error)
            failure = Failure(read.failure or "exception", _encodable(read.message))
        self.episode = self.episode or failure
        return Reply(failure)

    def _close(self) -> None:
        episode, self.episode = self.episode, None
        try:
            if isinstance(episode, Episode):
                episode.close()
        except USER_ERRORS as error:
            print(f"An environment's close() raised {_encodable(describe_error(error))}", file=sys.stderr, flush=True)

    def _check_size(self, result: StepResult) -> None:
        parts = [part for message in result.messages for part in message.parts]
        size = sum(len(part.encode()) if isinstance(part, str) else 3 * part.width * part.height for part in parts)
        size += len(json.dumps([result.info, [call.metrics for call in result.calls]]))
        if size > self.max_observation_mb * 2**20:
            raise InvalidAnswer(
                f"Its answer has {size / 2**20:.3g} MiB, over {KEY}.max_observation_mb={self.max_observation_mb:g}."
            )


def _ended_if_last(result: StepResult, turn: ModelTurn) -> StepResult:
    if result.done or turn.is_last:
        return replace(result, messages=(), done=True)
    if not result.messages:
        raise InvalidAnswer("It returned no message, yet is not done. Return a message, or done=True.")
    return result


def _pickled(state: object) -> bytes | None:
    try:
        return None if state is None else pickle.dumps(state)
    except Exception as error:
        raise InvalidAnswer(
            f"agent_data cannot go to the episode's next turn: {describe_error(error)}. Keep only plain values in it."
        ) from None


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
