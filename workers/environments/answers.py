"""Reads what a user's code returned into the plain classes of `messages`, or says what was expected of it."""

import base64
import contextlib
import io
import json
import math
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from workers.environments.messages import EpisodeRow, Message
from workers.reward.results import MAX_SCORE, numbers_in, shown
from workers.user_code import describe_error

OBSERVATION_ROLES = ("user", "tool")
Parts = tuple[str | Image.Image, ...]

_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTENT = 'text, or a list of {"type": "text", "text": ...} and {"type": "image", "image": a PIL image}'


class InvalidAnswer(Exception):
    """A user's code returned something wrong. The message says what was expected."""


def read_text(text: str) -> str:
    """Returns a plain `str` that UTF-8 can hold. A lone surrogate becomes U+FFFD."""
    return _SURROGATE.sub("\ufffd", str.__str__(text))


def read_image(image: Any, row: EpisodeRow) -> Image.Image:
    """Returns a PIL image, or a file's bytes, path or base64, as a plain RGB image, by the rules for a row's images."""
    if isinstance(image, Mapping) and (image.get("bytes") or image.get("path")):
        image = image.get("bytes") or image["path"]
    if not isinstance(image, Image.Image | bytes | str):
        raise InvalidAnswer(f"It returned {shown(image)} as an image. Return a PIL image.")
    if isinstance(image, Image.Image) and 0 in image.size:
        raise InvalidAnswer(f"It returned an empty image, of {image.width} x {image.height} pixels.")
    try:
        if isinstance(image, Image.Image) and (image.has_transparency_data or image.mode.startswith(("I", "F"))):
            image = _as_file(image)
        if not isinstance(image, Image.Image):
            image = row.decode_image(_located(image) if isinstance(image, str) else image)
        rgb = image if image.mode == "RGB" else image.convert("RGB")
        return Image.frombytes("RGB", rgb.size, rgb.tobytes())  # This leaves a subclass and any metadata behind.
    except Exception as error:
        raise InvalidAnswer(f"It returned an image that cannot be read: {describe_error(error)}.") from None


def _located(reference: str) -> bytes | str:
    if reference.startswith(("http://", "https://")):
        raise ValueError("a URL is not downloaded here; return the picture itself")
    if reference.startswith("data:"):
        return base64.b64decode(reference.partition(",")[2])
    if not os.path.exists(path := reference.removeprefix("file://")):
        with contextlib.suppress(ValueError):
            return base64.b64decode(reference, validate=True)
    return path


def _as_file(image: Image.Image) -> bytes:
    """Returns an uncompressed file with an image's pixels, and without its EXIF rotation."""
    is_deep = image.mode.startswith(("I", "F"))
    pixels = np.asarray(image, dtype=np.float32 if image.mode == "F" else np.int32) if is_deep else None
    file = io.BytesIO()
    Image.fromarray(np.asarray(image.convert("RGBA")) if pixels is None else pixels).save(file, "TIFF")
    return file.getvalue()


def read_parts(content: Any, row: EpisodeRow) -> Parts:
    """Reads a message's content. A part may also be a bare string or image."""
    parts: list[str | Image.Image] = []
    for part in content if isinstance(content, list | tuple) else [content]:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if isinstance(text := part.get("text") if kind == "text" else part, str):
            parts.append(read_text(text))
        elif isinstance(part, Image.Image):
            parts.append(read_image(part, row))
        elif kind == "image" and "image" in part:
            parts.append(read_image(part["image"], row))
        else:
            raise InvalidAnswer(f"It returned {shown(part)} in a message. A message's content is {_CONTENT}.")
    return tuple(parts)


def read_observation(returned: Any, row: EpisodeRow) -> tuple[Message, ...]:
    """Reads a list of messages. A lone message will do, and so will the content of one user message."""
    items = [] if returned is None else returned if isinstance(returned, list | tuple) else [returned]
    if items and not any(isinstance(item, Mapping) and item.keys() & {"role", "content"} for item in items):
        return (Message("user", read_parts(items, row)),)
    return tuple(_read_message(item, row) for item in items)


def _read_message(message: Any, row: EpisodeRow) -> Message:
    if not isinstance(message, Mapping) or "content" not in message or message.get("role") not in OBSERVATION_ROLES:
        raise InvalidAnswer(
            f'It returned the message {shown(message)}. Return {{"role": "user" or "tool", "content": ...}}.'
        )
    return Message(read_text(message["role"]), read_parts(message["content"], row))


def read_tuple(returned: Any, method: str, *names: str) -> tuple[Any, ...]:
    """Checks that a method returned one value for each of `names`."""
    if not isinstance(returned, tuple | list) or len(returned) != len(names):
        raise InvalidAnswer(f"{method} returned {shown(returned)}. Return ({', '.join(names)}).")
    return tuple(returned)


def read_reward(reward: Any) -> float | None:
    if reward is None:
        return None
    if numbers := numbers_in({"reward": reward}):
        return numbers["reward"]
    raise InvalidAnswer(
        f"It returned the reward {shown(reward)}. Return a finite number of size up to {MAX_SCORE:g}, or None."
    )


def read_done(done: Any) -> bool:
    if numbers_in({"done": done}).get("done") not in (0, 1):
        raise InvalidAnswer(f"It returned {shown(done)} as done. Return True or False.")
    return bool(done)


def read_metrics(metrics: Any) -> dict[str, float]:
    """Returns the entries that are numbers."""
    if not isinstance(metrics, Mapping | None):
        raise InvalidAnswer(f"It returned {shown(metrics)} as metrics. Return a dict.")
    return {read_text(name): number for name, number in numbers_in(metrics or {}).items()}


def read_info(info: Any, name: str) -> dict[str, Any]:
    """Returns the entries that JSON can hold. The others, such as a picture, are of use only to the environment."""
    if not isinstance(info, Mapping | None):
        raise InvalidAnswer(f"It returned {shown(info)} as {name}. Return a dict.")
    kept = {}
    for key, value in (info or {}).items():
        with contextlib.suppress(InvalidAnswer, RecursionError):
            kept[read_text(str(key))] = read_json(value, name)
    return kept


def read_json(value: Any, name: str) -> Any:
    """Returns a copy of `value` that JSON can hold. Arrays and sets become lists, and NaN and infinity None."""

    def plain(item: Any) -> Any:
        if isinstance(item, str):
            return read_text(item)
        if isinstance(item, float):
            return float(item) if math.isfinite(item) else None
        if item is None or isinstance(item, int):
            return json.loads(json.dumps(item))
        if isinstance(item, Mapping):
            return {read_text(str(key)): plain(entry) for key, entry in item.items()}
        if isinstance(item, list | tuple | set | frozenset):
            return list(map(plain, item))
        if hasattr(item, "tolist"):
            return plain(item.tolist())
        raise InvalidAnswer(f"{name} holds {shown(item)}. Keep only numbers, text, lists and dicts in it.")

    return plain(value)
