"""Presents an episode's row to a user's code."""

from typing import Any

from PIL.Image import Image

from workers.environments.messages import EpisodeRow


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
