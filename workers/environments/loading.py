"""Imports the environment or the tools that the config names, and tells which framework they were written for."""

from conf.episode_schema import KEY, MultiTurnConfig
from conf.errors import ConfigError
from workers.environments.functions import FunctionTool
from workers.environments.own import OwnAdapter
from workers.environments.protocol import Adapter
from workers.environments.tools import ToolAdapter
from workers.reward import compat
from workers.user_code import load_import_path


def load_adapter(config: MultiTurnConfig) -> Adapter:
    compat.install()
    if config.environment and config.has_tools:
        raise ConfigError(
            f"{KEY}.environment cannot be combined with tools, since each would answer every turn. Remove one."
        )
    if config.environment:
        return OwnAdapter(load_import_path(config.environment, f"{KEY}.environment"), config.environment_kwargs)
    return ToolAdapter([FunctionTool(load_import_path(name, f"{KEY}.tools")) for name in config.tools], config)
