"""Answers a turn by running the tools that it calls."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from conf.episode_schema import MultiTurnConfig
from conf.errors import ConfigError
from workers.environments.agent_data import AgentData, History
from workers.environments.answers import InvalidAnswer, Parts, read_info, read_json, read_text
from workers.environments.messages import EnvironmentInfo, EpisodeRow, Message, ModelTurn, Schema, StepResult
from workers.environments.parsers import Call, parse_calls
from workers.environments.protocol import USER_ERRORS, Adapter, Episode, run_together
from workers.turn import ToolCall
from workers.user_code import describe_error

_MAX_NAME_CHARACTERS = 100


@dataclass(frozen=True)
class ToolOutput:
    """What one call gave."""

    parts: Parts
    reward: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    error: str = ""


class Tool:
    """A tool of any kind. It is constructed before the fork, and its methods are called after."""

    origin: str  # How messages name it.
    reads_history = False  # Whether it gets `agent_data`. If no tool does, nothing is kept between turns.

    def prepare(self) -> None:
        """Constructs what this process's calls share."""

    def schema(self) -> Schema:
        raise NotImplementedError

    def call(self, arguments: dict[str, Any], episode: "ToolEpisode") -> ToolOutput:
        raise NotImplementedError


def describe_tools(tools: Sequence[Tool]) -> tuple[Schema, ...]:
    """Returns the tools' schemas, after checking that each has a name of its own."""
    schemas: dict[str, tuple[Tool, Schema]] = {}
    for tool in tools:
        try:
            schema = read_json(tool.schema(), f"The schema of {tool.origin}")
        except InvalidAnswer as error:
            raise ConfigError(str(error)) from None
        name = schema["function"]["name"]
        if name in schemas:
            raise ConfigError(f"Two tools are named {name}: {schemas[name][0].origin} and {tool.origin}. Rename one.")
        schemas[name] = tool, schema
    return tuple(schema for _, schema in schemas.values())


class ToolAdapter(Adapter):
    def __init__(self, tools: Sequence[Tool], config: MultiTurnConfig) -> None:
        self.tools, self.config = tools, config

    def prepare(self) -> None:
        for tool in self.tools:
            tool.prepare()

    def describe(self) -> EnvironmentInfo:
        return EnvironmentInfo(describe_tools(self.tools))

    def start(self, row: EpisodeRow, state: Any) -> Episode:
        history = state or (History() if any(tool.reads_history for tool in self.tools) else None)
        return ToolEpisode(self.tools, self.info.tool_schemas, self.config, row, history)


class ToolEpisode(Episode):
    """An episode that goes on for as long as the model calls tools."""

    def __init__(
        self,
        tools: Sequence[Tool],
        schemas: Sequence[Schema],
        config: MultiTurnConfig,
        row: EpisodeRow,
        history: History | None = None,
    ) -> None:
        self.schemas, self.config, self.row, self.state = schemas, config, row, history
        self.agent_data = AgentData(row, history) if history else None
        names = [schema["function"]["name"] for schema in schemas]
        self.tools = {name: tool for name, tool in zip(names, tools, strict=True) if name in row.tool_names}

    def step(self, turn: ModelTurn) -> StepResult:
        parsed = [] if turn.is_last else parse_calls(turn.text, self.config.format, self.schemas)
        calls = parsed[: self.config.max_parallel_calls]
        if not calls:
            return StepResult(info=self._extra_fields())
        if self.state:
            self.state.messages.append(Message("assistant", (turn.text,)))
        outputs = self.run_calls(calls)
        records = [
            ToolCall(read_text(call.name[:_MAX_NAME_CHARACTERS]), output.reward, output.error, output.metrics)
            for call, output in zip(calls, outputs, strict=True)
        ]
        messages = tuple(map(self._message, outputs))
        if self.agent_data:
            self.agent_data.finish_turn(messages, records)
        return StepResult(messages, done=False, calls=tuple(records), info=self._extra_fields())

    def run_calls(self, calls: Sequence[Call]) -> list[ToolOutput]:
        return run_together([functools.partial(self.run_call, call) for call in calls])

    def run_call(self, call: Call) -> ToolOutput:
        """Runs one call. If the model may be the cause of an error, it is told of it and the episode goes on."""
        if call.name not in self.tools:
            name, known = call.name[:_MAX_NAME_CHARACTERS], ", ".join(self.tools) or "none"
            return failed_call(f"There is no tool named {name!r}. The tools are: {known}.")
        if not isinstance(call.arguments, dict):
            return failed_call("The arguments must be a JSON object.")
        try:
            return self.tools[call.name].call(call.arguments, self)
        except InvalidAnswer as error:
            raise InvalidAnswer(f"The tool {call.name}: {error}") from None
        except USER_ERRORS as error:
            return failed_call(describe_error(error))

    def _extra_fields(self) -> dict[str, Any]:
        return read_info(self.agent_data.extra_fields, "extra_fields") if self.agent_data else {}

    def _message(self, output: ToolOutput) -> Message:
        text = "".join(part for part in output.parts if isinstance(part, str))
        images = [part for part in output.parts if not isinstance(part, str)]
        kept = truncate(text, self.config.max_tool_response_length, self.config.tool_response_truncate_side)
        return Message("tool", (*images, kept) if kept or not images else tuple(images))


def failed_call(error: str, reward: float = 0.0) -> ToolOutput:
    return ToolOutput((read_text(f"Error: {error}"),), reward, error=read_text(error))


def truncate(text: str, limit: int, side: str) -> str:
    """Keeps `limit` characters of a longer text, and marks the side that was removed."""
    if len(text) <= limit:
        return text
    if side == "left":
        return f"(truncated)...{text[-limit:]}"
    if side == "right":
        return f"{text[:limit]}...(truncated)"
    return f"{text[: limit // 2]}...(truncated)...{text[len(text) - limit // 2 :]}"
