"""Imports the environment or the tools that the config names, and tells which framework they were written for."""

import contextlib
import importlib.util
import inspect
from typing import Any

from conf.episode_schema import KEY, MultiTurnConfig
from conf.errors import ConfigError, suggest
from conf.setting import MODULE_PREFIX, split_import_path
from workers.environments import stand_ins
from workers.environments.functions import FunctionTool
from workers.environments.own import OwnAdapter
from workers.environments.protocol import Adapter
from workers.environments.slime import SlimeAdapter
from workers.environments.swift import GymAdapter, SchedulerAdapter
from workers.environments.swift_classes import Env, MultiTurnScheduler, envs, multi_turns
from workers.environments.tools import Tool, ToolAdapter
from workers.environments.trl import TrlAdapter
from workers.environments.zoom import ZoomTool
from workers.reward.compat import is_stub
from workers.reward.conventions import Parameters
from workers.user_code import load_import_path, load_module

ZOOM = "zoom"
GYM_SCHEDULER = "gym_scheduler"  # ms-swift's name for running the environment that each row names.
_ENVIRONMENT_KEY = f"{KEY}.environment"


def load_adapter(config: MultiTurnConfig) -> Adapter:
    """Imports the user's code, but constructs none of it."""
    if config.environment and config.has_tools:
        raise ConfigError(
            f"{_ENVIRONMENT_KEY} cannot be combined with tools: each would answer every turn. Remove one."
        )
    if config.environment_kwargs and not config.environment:
        raise ConfigError(f"{KEY}.environment_kwargs has no effect without {_ENVIRONMENT_KEY}. Remove it.")
    stand_ins.install()
    for plugin in config.plugins:
        load_module(plugin, f"{KEY}.plugins")
    return _load_environment(config.environment, config) if config.environment else ToolAdapter(_tools(config), config)


def _tools(config: MultiTurnConfig) -> list[Tool]:
    tools: list[Tool] = []
    # These two import Pydantic, which other tools need not wait for.
    if config.tool_config_path:
        from workers.environments.tool_config import load_tool_config

        tools += load_tool_config(config.tool_config_path)
    if config.function_tool_path:
        from workers.environments.verl_tools import load_function_tools

        tools += load_function_tools(config.function_tool_path)
    return [*tools, *map(_load_tool, config.tools)]


def _load_tool(name: str) -> Tool:
    if name == ZOOM:
        return ZoomTool()
    if not split_import_path(name):
        raise ConfigError(f"{KEY}.tools has {name}.{suggest(name, [ZOOM])} Write {ZOOM}, or file.py:function.")
    function = load_import_path(name, f"{KEY}.tools")
    if inspect.isclass(function):
        raise ConfigError(
            f"{KEY}.tools has the class {name}, but takes functions. Name verl's tool classes in "
            f"{KEY}.tool_config_path, and an environment in {_ENVIRONMENT_KEY}."
        )
    return FunctionTool(function)


def _load_environment(name: str, config: MultiTurnConfig) -> Adapter:
    if name in multi_turns:
        return SchedulerAdapter(_implemented(multi_turns[name], name), config)
    if name in envs or name == GYM_SCHEDULER:
        return GymAdapter(_implemented(envs.get(name), name), config)
    if path := name if name.endswith(".py") else _as_module(name):
        module = load_module(path, _ENVIRONMENT_KEY)
        if not callable(getattr(module, "build_env", None)):
            raise ConfigError(
                f"{name} has no build_env(sample, args), as slime's environments do. Name a class in it, as in "
                f"{_ENVIRONMENT_KEY}={path}:Class."
            )
        return SlimeAdapter(module.build_env, getattr(module, "format_observation", None), config)
    if not split_import_path(name):
        raise ConfigError(
            f"There is no environment {name}.{suggest(name, [*multi_turns, *envs, GYM_SCHEDULER])} Write "
            f"{_ENVIRONMENT_KEY}=file.py:Class, or name the file that registers it in {KEY}.plugins."
        )
    return _adapt(_implemented(load_import_path(name, _ENVIRONMENT_KEY), name), config)


def _adapt(code: Any, config: MultiTurnConfig) -> Adapter:
    is_class = inspect.isclass(code)
    if is_class and issubclass(code, MultiTurnScheduler):
        return SchedulerAdapter(code, config)
    if is_class and issubclass(code, Env):
        return GymAdapter(code, config)
    if getattr(code, "__name__", "") == "build_env":
        return SlimeAdapter(code, getattr(inspect.getmodule(code), "format_observation", None), config)
    parameters = Parameters(code)
    takes_row = "row" in parameters.names or set(parameters.required) - set(config.environment_kwargs)
    if not takes_row and (not is_class or hasattr(code, "reset")):
        return TrlAdapter(code, config)
    return OwnAdapter(code, config.environment_kwargs)


def _implemented(code: Any, name: str) -> Any:
    if is_stub(code):
        raise ConfigError(f"{name} builds on {code.origin}, which LookOnce does not have. See docs/tools.md.")
    return code


def _as_module(name: str) -> str | None:
    """Returns `pkg://module` if the whole name is a module's. The config writes `a.b` as `pkg://a:b`, whatever b is."""
    dotted = name.removeprefix(MODULE_PREFIX).replace(":", ".")
    with contextlib.suppress(Exception):  # What fails here fails again, with a message, as it loads.
        if ".py:" not in name and importlib.util.find_spec(dotted):
            return MODULE_PREFIX + dotted
    return None
