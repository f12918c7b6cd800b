"""The built-in tool that crops a row's picture at its full resolution."""

import math
from typing import Any

from workers.environments.answers import read_image, read_text
from workers.environments.messages import Schema
from workers.environments.rows import create_kwargs
from workers.environments.tools import Tool, ToolEpisode, ToolOutput, failed_call

MIN_SIDE = 28
MAX_ASPECT_RATIO = 100
BAD_BOX_REWARD = -0.05
SCHEMA: Schema = {
    "type": "function",
    "function": {
        "name": "image_zoom_in_tool",
        "description": "Shows a region of an image in more detail.",
        "parameters": {
            "type": "object",
            "properties": {
                "bbox_2d": {
                    "type": "array",
                    "items": {"type": "number"},
                    "description": "The region as [x1, y1, x2, y2]: its top left and bottom right corners.",
                },
                "label": {"type": "string", "description": "What the region holds."},
                "image_index": {"type": "integer", "description": "Which of the question's images, from 0."},
            },
            "required": ["bbox_2d"],
        },
    },
}


class ZoomTool(Tool):
    origin = "the built-in zoom"

    def __init__(self, schema: Schema | None = None) -> None:
        self._schema = schema or SCHEMA

    def schema(self) -> Schema:
        return self._schema

    def call(self, arguments: dict[str, Any], episode: ToolEpisode) -> ToolOutput:
        row, box, label = episode.row, arguments.get("bbox_2d"), arguments.get("label")
        given = create_kwargs(row, self._schema["function"]["name"]).get("image")
        sources = [given, *row.context.images[1:]] if given else row.context.images
        index = 0 if arguments.get("image_index") is None else arguments["image_index"]
        if not sources:
            return failed_call("There is no image to zoom in on.")
        if type(index) is not int or not 0 <= index < len(sources):
            return failed_call(f"image_index must be from 0 to {len(sources) - 1}.", BAD_BOX_REWARD)
        if not (isinstance(box, list) and len(box) == 4 and all(map(_is_coordinate, box))):
            return failed_call("bbox_2d must be four numbers: [x1, y1, x2, y2].", BAD_BOX_REWARD)
        image = read_image(sources[index], row)
        bottom, right = row.box_extents[index] if row.box_extents else (image.height, image.width)
        xs = [min(max(x, 0), right) * image.width / right for x in box[0::2]]
        ys = [min(max(y, 0), bottom) * image.height / bottom for y in box[1::2]]
        short, long = sorted((xs[1] - xs[0], ys[1] - ys[0]))
        if short <= 0 or long > MAX_ASPECT_RATIO * short:
            return failed_call(f"The region {box} is empty or too thin.", BAD_BOX_REWARD)
        growth = max(1, MIN_SIDE / short)
        (x1, x2), (y1, y2) = _pixel_span(xs, growth, image.width), _pixel_span(ys, growth, image.height)
        text = f"This is the region {box}{f' ({label})' if label else ''}."
        return ToolOutput((image.crop((x1, y1, x2, y2)), read_text(text)), reward=0.0)


def _is_coordinate(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _pixel_span(ends: list[float], growth: float, size: int) -> tuple[int, int]:
    """Returns the whole pixels of a span, after growing it about its centre and shifting it back into the picture."""
    if growth == 1:
        return math.floor(ends[0]), min(math.ceil(ends[1]), size)
    length = min(round((ends[1] - ends[0]) * growth), size)
    start = min(max(round((ends[0] + ends[1] - length) / 2), 0), size - length)
    return start, start + length
