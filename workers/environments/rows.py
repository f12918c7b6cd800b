"""Presents an episode's row to a user's code."""

import json
from collections.abc import Sequence
from typing import Any

from PIL.Image import Image

from workers.environments.answers import InvalidAnswer
from workers.environments.messages import EpisodeRow, Message
from workers.reward.results import shown

_PLACEHOLDER = "<image>"


def row_images(row: EpisodeRow) -> list[Image]:
    """Returns the row's images, at their original size."""
    return list(map(row.decode_image, row.context.images))


def row_values(row: EpisodeRow) -> dict[str, Any]:
    """Returns the file's columns, and what LookOnce has read from them under the names that are left."""
    context = row.context
    read = {
        "extra_info": context.extra_info,
        "answer": context.answer,
        "data_source": context.data_source,
        "messages": [{"role": role, "content": text} for role, text in context.messages],
    }
    return {**context.extra_info, **read, **context.media, **context.columns, "images": row_images(row)}


def dict_cell(cell: Any, name: str) -> dict[str, Any]:
    """Returns a row's dict, which a table may hold as JSON, or as a null if it is empty."""
    try:
        value = json.loads(cell or "null") if isinstance(cell, str) else cell
    except ValueError:
        value = cell
    if not isinstance(value, dict | None):
        raise InvalidAnswer(f"The row's {name} is {shown(value)}. Make it a dict.")
    return value or {}


def create_kwargs(row: EpisodeRow, tool: str) -> dict[str, Any]:
    """Returns verl's `extra_info.tools_kwargs.<tool>.create_kwargs`."""
    value, name = row.context.extra_info, "extra_info"
    for key in ("tools_kwargs", tool, "create_kwargs"):
        name += f".{key}"
        value = dict_cell(value.get(key), name)
    return value


def row_messages(row: EpisodeRow) -> tuple[Message, ...]:
    """Returns the row's prompt, with its images in their places."""
    return place_images([Message(role, (text,)) for role, text in row.context.messages], row_images(row))


def refuse_videos(row: EpisodeRow) -> None:
    if row.context.videos:
        raise InvalidAnswer("The row has a video, which a prompt that comes from a reset cannot hold.")


def place_images(messages: Sequence[Message], images: Sequence[Image]) -> tuple[Message, ...]:
    """Puts the images where the text has `<image>`, which is ordinary text if there are none.

    As in ms-swift, images that lack a placeholder go before the first message that is not the system's.
    """
    if not images:
        return tuple(messages)
    places = sum(part.count(_PLACEHOLDER) for message in messages for part in message.parts if isinstance(part, str))
    first = next((index for index, message in enumerate(messages) if message.role != "system"), None)
    if places > len(images) or first is None:
        raise InvalidAnswer(f"It gave {len(images)} images for {places} {_PLACEHOLDER} in its messages. Give one each.")
    unplaced, placed, result = images[: len(images) - places], iter(images[len(images) - places :]), []
    for index, message in enumerate(messages):
        parts: list[str | Image] = list(unplaced) if index == first else []
        for part in message.parts:
            start, *rest = part.split(_PLACEHOLDER) if isinstance(part, str) else [part]
            parts += [start, *(item for text in rest for item in (next(placed), text))]
        kept = tuple(part for part in parts if not isinstance(part, str) or part)
        result.append(Message(message.role, kept or ("",)))
    return tuple(result)
