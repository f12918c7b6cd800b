"""Runs TRL's environments: classes whose public methods are the tools, with `reset` and perhaps `get_reward`."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from conf.episode_schema import MultiTurnConfig
from conf.errors import ConfigError
from workers.environments.answers import read_parts, read_reward
from workers.environments.functions import FunctionTool
from workers.environments.messages import EnvironmentInfo, EpisodeRow, Message, ModelTurn, StepResult
from workers.environments.parsers import Call
from workers.environments.protocol import Adapter, Episode, finished
from workers.environments.rows import refuse_videos, row_messages, row_values
from workers.environments.tools import ToolEpisode, ToolOutput, describe_tools
from workers.reward.conventions import Parameters


class TrlAdapter(Adapter):
    def __init__(self, factory: Any, config: MultiTurnConfig) -> None:
        self.factory, self.config = factory, config

    def describe(self) -> EnvironmentInfo:
        environment = self._construct()
        if not callable(getattr(environment, "reset", None)):
            raise ConfigError(
                f"{self.config.environment} takes no row, so it is run as TRL's environments are, but it has no "
                "method reset(**row). docs/tools.md lists every form of environment."
            )
        scores = hasattr(environment, "get_reward")
        schemas = describe_tools(_methods(environment))
        return EnvironmentInfo(schemas, has_reset=True, adds_to_score=scores, scores_at_end=scores)

    def start(self, row: EpisodeRow, state: Any) -> Episode:
        return _TrlEpisode(self._construct(), self.info, self.config, row)

    def _construct(self) -> Any:
        return self.factory(**copy.deepcopy(self.config.environment_kwargs))


def _methods(environment: Any) -> list[FunctionTool]:
    names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
    public = [name for name in names if not name.startswith("_") and name not in ("reset", "get_reward")]
    return [FunctionTool(getattr(environment, name)) for name in public]


class _TrlEpisode(ToolEpisode):
    def __init__(self, environment: Any, info: EnvironmentInfo, config: MultiTurnConfig, row: EpisodeRow) -> None:
        super().__init__(_methods(environment), info.tool_schemas, config, row)
        self.environment = environment

    def reset(self) -> tuple[Message, ...]:
        """Appends what the environment's `reset` returns to the prompt's last message."""
        refuse_videos(self.row)
        values = row_values(self.row)
        values = {"prompt": values["messages"], **values, "image": next(iter(values["images"]), None)}
        returned = finished(self.environment.reset(**Parameters(self.environment.reset).accepted(values)))
        *earlier, last = row_messages(self.row)
        added = () if returned is None else read_parts(returned, self.row)
        return (*earlier, Message(last.role, (*last.parts, *added)))

    def step(self, turn: ModelTurn) -> StepResult:
        result = super().step(turn)
        if result.done and hasattr(self.environment, "get_reward"):
            return replace(result, reward=read_reward(finished(self.environment.get_reward())))
        return result

    def run_calls(self, calls: Sequence[Call]) -> list[ToolOutput]:
        """Runs the calls in order, since they change one object."""
        return list(map(self.run_call, calls))
