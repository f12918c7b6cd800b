"""Runs an environment in LookOnce's own form: `Class(row)`, whose `step(text)` returns messages, reward and done."""

import copy
import inspect
from typing import Any

from conf.episode_schema import KEY
from conf.errors import ConfigError
from workers.environments.answers import read_done, read_observation, read_reward, read_tuple
from workers.environments.messages import EpisodeRow, ModelTurn, StepResult
from workers.environments.protocol import Adapter, Episode, close_if_able, finished
from workers.environments.rows import row_values


class OwnAdapter(Adapter):
    def __init__(self, code: Any, kwargs: dict[str, Any]) -> None:
        self.code, self.kwargs = code, kwargs
        name = getattr(code, "__name__", code)
        if inspect.isclass(code) and not callable(getattr(code, "step", None)):
            raise ConfigError(f"{name} has no method step(text). docs/tools.md lists every form of environment.")
        try:
            inspect.signature(code).bind(None, **kwargs)
        except TypeError as error:
            raise ConfigError(
                f"{name} cannot be constructed as an environment: {error}. It must take the row, and then "
                f"the keywords in {KEY}.environment_kwargs. docs/tools.md lists every form."
            ) from None

    def start(self, row: EpisodeRow, state: Any) -> Episode:
        return _OwnEpisode(finished(self.code(row_values(row), **copy.deepcopy(self.kwargs))), row)


class _OwnEpisode(Episode):
    def __init__(self, environment: Any, row: EpisodeRow) -> None:
        self.environment, self.row = environment, row

    def step(self, turn: ModelTurn) -> StepResult:
        returned = finished(self.environment.step(turn.text))
        messages, reward, done = read_tuple(returned, "step()", "messages", "reward", "done")
        if read_done(done) or turn.is_last:
            return StepResult(reward=read_reward(reward))
        return StepResult(read_observation(messages, self.row), read_reward(reward), done=False)

    def close(self) -> None:
        close_if_able(self.environment)
