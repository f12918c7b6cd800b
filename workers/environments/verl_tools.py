"""Runs verl's tool classes and function tools."""

import copy
import functools
import json
from typing import Any

from conf.episode_schema import KEY
from conf.errors import ConfigError
from workers.environments import verl_classes
from workers.environments.answers import InvalidAnswer, read_metrics, read_reward, read_tuple
from workers.environments.functions import FunctionTool, read_response
from workers.environments.messages import EpisodeRow, Schema
from workers.environments.protocol import finished
from workers.environments.rows import create_kwargs
from workers.environments.tools import Tool, ToolEpisode, ToolOutput
from workers.reward.conventions import Parameters
from workers.reward.results import shown
from workers.user_code import load_module


class ClassTool(Tool):
    reads_history = True

    def __init__(self, code: Any, config: dict[str, Any], schema: Schema | None) -> None:
        self.code, self.config, self.given_schema = code, config, schema
        self.origin = f"the class {code.__name__}"

    def prepare(self) -> None:
        schema = self.given_schema and verl_classes.OpenAIFunctionToolSchema.model_validate(self.given_schema)
        self.tool = self.code(config=copy.deepcopy(self.config), tool_schema=schema)
        self._schema = verl_classes.as_dict(getattr(self.tool, "tool_schema", None) or schema)

    def schema(self) -> Schema:
        return self._schema

    def call(self, arguments: dict[str, Any], episode: ToolEpisode) -> ToolOutput:
        given = copy.deepcopy(create_kwargs(episode.row, self._schema["function"]["name"]))
        # Tools from before verl 0.6 take the entries as keywords, and return only the id.
        create = Parameters(self.tool.create)
        named = {name: given.get(name) for name in create.names if name in given or name == "instance_id"}
        created = finished(self.tool.create(**named | create.accepted({"create_kwargs": given})))
        instance_id = created[0] if isinstance(created, tuple) else created
        try:
            keywords = Parameters(self.tool.execute).accepted({"agent_data": episode.agent_data})
            returned = finished(self.tool.execute(instance_id, arguments, **keywords))
            return _read(*read_tuple(returned, "execute()", "response", "reward", "metrics"), row=episode.row)
        finally:
            finished(self.tool.release(instance_id))


class RegisteredFunction(FunctionTool):
    """A function under `@function_tool`."""

    def __init__(self, registration: verl_classes.Registration) -> None:
        super().__init__(registration.function)
        self.registration = registration

    def schema(self) -> Schema:
        schema = verl_classes.as_dict(self.registration.schema or super().schema())
        schema["function"]["name"] = self.registration.name or schema["function"]["name"]
        return schema

    def call(self, arguments: dict[str, Any], episode: ToolEpisode) -> ToolOutput:
        returned = finished(self.function(**arguments))
        if not isinstance(returned, tuple):
            returned = (returned,)
        if not 1 <= len(returned) <= 3:
            raise InvalidAnswer(f"It returned {shown(returned)}. Return a response, or (response, reward, metrics).")
        response, reward, metrics = (*returned, None, None)[:3]
        return _read(response, 0.0 if reward is None else reward, metrics, row=episode.row)


def load_function_tools(path: str) -> list[Tool]:
    """Imports a file, and returns the functions that it and the modules that it imports have registered."""
    load_module(path, f"{KEY}.function_tool_path")
    if not verl_classes.registered_functions:
        raise ConfigError(f"{path} has no function under @function_tool. Add one, or change {KEY}.function_tool_path.")
    return list(map(RegisteredFunction, verl_classes.registered_functions))


def _read(response: Any, reward: Any, metrics: Any, *, row: EpisodeRow) -> ToolOutput:
    parts = read_response(response, row, functools.partial(json.dumps, ensure_ascii=False, default=str))
    return ToolOutput(parts, read_reward(reward), read_metrics(metrics))
