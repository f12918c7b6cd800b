"""Runs typed and documented functions as tools, as TRL does."""

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from PIL.Image import Image

from conf.errors import ConfigError
from workers.environments.answers import read_parts, read_text
from workers.environments.messages import Schema
from workers.environments.protocol import finished
from workers.environments.tools import Tool, ToolEpisode, ToolOutput
from workers.user_code import describe_error


class FunctionTool(Tool):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.origin = f"the function {getattr(function, '__qualname__', function)}"

    def schema(self) -> Schema:
        if not sys.modules.keys() & {"torch", "transformers"}:
            # Transformers would spend seconds on importing PyTorch. Only a throwaway process comes here.
            sys.modules["torch"] = None  # type: ignore[assignment]
            os.environ["TRANSFORMERS_VERBOSITY"] = "error"
        from transformers.utils import get_json_schema

        try:
            return get_json_schema(self.function)
        except Exception as error:
            raise ConfigError(
                f"Cannot describe {self.origin} as a tool: {describe_error(error)}. It needs a type for each "
                "parameter, and a docstring with an `Args:` section. docs/tools.md has an example."
            ) from None

    def call(self, arguments: dict[str, Any], episode: ToolEpisode) -> ToolOutput:
        return self.read(finished(self.function(**arguments)), episode)

    def read(self, returned: Any, episode: ToolEpisode) -> ToolOutput:
        """Reads a message's parts as such, and anything else as its `str`."""
        items = returned if isinstance(returned, list | tuple) else [returned]
        if any(map(_is_part, items)):
            return ToolOutput(read_parts(returned, episode.row))
        return ToolOutput((read_text(str(returned)),))


def _is_part(item: Any) -> bool:
    if isinstance(item, Mapping):
        return item.get("type") in ("text", "image", "video") and item["type"] in item
    return isinstance(item, Image)
