"""Runs typed and documented functions as tools, as TRL does."""

import os
import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from PIL.Image import Image

from conf.errors import ConfigError
from workers.environments.answers import InvalidAnswer, Parts, read_image, read_parts, read_text
from workers.environments.messages import EpisodeRow, Schema
from workers.environments.protocol import finished
from workers.environments.tools import Tool, ToolEpisode, ToolOutput
from workers.user_code import describe_error

_RESPONSE_FIELDS = ("text", "image", "video")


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
        return ToolOutput(read_response(finished(self.function(**arguments)), episode.row))


def read_response(returned: Any, row: EpisodeRow, write_dict: Callable[[Any], str] = str) -> Parts:
    """Reads a message's parts, or verl's `ToolResponse`, as such. Anything else is shown as text."""
    if any(map(_is_part, returned if isinstance(returned, list | tuple) else [returned])):
        return read_parts(returned, row)
    if isinstance(returned, Mapping):
        if not any(isinstance(image, Image) for image in _listed(returned.get("image"))):
            return (read_text(write_dict(returned)),)
        returned = SimpleNamespace(**{name: returned.get(name) for name in _RESPONSE_FIELDS})  # As in verl 0.5.
    if not all(hasattr(returned, name) for name in _RESPONSE_FIELDS):
        return (read_text(str(returned)),)
    if returned.video:
        raise InvalidAnswer("It returned a video. Return its frames as images.")
    images = [read_image(image, row) for image in _listed(returned.image) if image is not None]
    return (*images, *read_parts(returned.text or "", row))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _is_part(item: Any) -> bool:
    if isinstance(item, Mapping):
        return item.get("type") in ("text", "image", "video") and item["type"] in item
    return isinstance(item, Image)
