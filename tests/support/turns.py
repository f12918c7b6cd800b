"""Rows, turns and calls for the tests of environments and tools."""

import io
import json

from PIL import Image

from trainer.data.images import decode_image
from workers.environments.messages import EpisodeRow, ModelTurn
from workers.reward.messages import RowContext


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def row_of(sandbox=None, images=None, extents=None, tool_names=None, **changes):
    """A row with a red picture of 40 x 30, which offers all of the sandbox's tools."""
    images = [Image.new("RGB", (40, 30), "red")] if images is None else images
    values = {
        "where": "train.parquet, row 0",
        "data_source": "shapes",
        "answer": "7",
        "extra_info": {},
        "columns": {},
        "media": {},
        "messages": [("user", "<image>" * len(images) + "How many?")],
        "prompt": "the rendered prompt",
        "prompt_ids": [1, 2, 3],
        "step": 1,
        "images": list(map(png, images)),
    }
    if tool_names is None:
        tool_names = [schema["function"]["name"] for schema in (sandbox.info.tool_schemas if sandbox else ())]
    extents = extents or [(image.height, image.width) for image in images]
    return EpisodeRow(RowContext(**values | changes), decode_image, tuple(extents), tuple(tool_names))


def turn(text, number=1, was_cut=False, is_last=False):
    return ModelTurn(text, [10, 11, 12], number, was_cut, is_last)


def call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
