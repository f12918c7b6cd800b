"""Finds the columns of a row that look meant for the model, but that the job does not read."""

import re
from collections.abc import Iterator
from typing import Any

from trainer.data.cells import is_blank, parse_nested

_NAMES = {"image": "image|img|picture|photo|pic|screenshot", "video": "video"}
_SUFFIXES = {"image": "png|jpe?g|webp|gif|bmp|tiff?|avif", "video": "mp4|mkv|webm|mov|avi"}
_NAME_ENDING = r"s?([ _-]?(\d+|(path|url|file|name|filename|file_name|base64|b64|byte|data|list)s?))?$"
_MEDIA_NAME = {kind: re.compile(rf"(^|[ _-])({names}){_NAME_ENDING}", re.IGNORECASE) for kind, names in _NAMES.items()}
_MEDIA_FILE = {kind: re.compile(rf"\.({ends})(['\"]\]|\?\S*)?$", re.IGNORECASE) for kind, ends in _SUFFIXES.items()}
_LISTS_OPTIONS = re.compile(r"(?<!\w)B[.:)]")
_MAX_PATH = 2000
_UNSET = ("[]", "{}", "single_turn_agent")
_OF_SINGLE_REPLIES = dict.fromkeys(
    ("agent_name", "tools", "tools_kwargs", "interaction_kwargs"), "the model gives one reply, and is offered no tools"
)
_OF_EPISODES = {
    "tools": "the job's own tools are offered, or those that extra_info.tool_selection names",
    "interaction_kwargs": "verl's interactions are not run; write an environment",
}
_UNSUPPORTED = {
    **dict.fromkeys(("audios", "audio"), "the model gets no audio"),
    "chat_template_kwargs": "set data.apply_chat_template_kwargs, and put an image's options in its entry",
}


def unread_media_column(record: dict[str, Any], kind: str, has_media: bool) -> str | None:
    """Returns a column that seems to hold an "image" or a "video", among those that were not read.

    Beside media that was read, another column is usually its name or a copy. So only one like `image_2` counts there.
    """
    for name, cell in record.items():
        if has_media and not (name[-1:].isdigit() and _MEDIA_NAME[kind].search(name)):
            continue
        is_named = _MEDIA_NAME[kind].search(name)
        first = cell[0] if isinstance(cell, list) and cell else cell
        if is_named and isinstance(first, str | bytes | dict) and not is_blank(first) and first != "[]":
            return name
        if _holds_media(first, kind):
            return name
    return None


def unread_extra_media(extra_info: dict[Any, Any]) -> Iterator[str]:
    """Yields a warning if the `extra_info` of a row without media seems to hold some. No config key can name it."""
    for kind in _NAMES:
        if name := unread_media_column({str(key): cell for key, cell in extra_info.items()}, kind, has_media=False):
            yield f"extra_info.{name} seems to hold {kind}s, which the model does not see. Move it to a column {kind}s."


def _holds_media(cell: Any, kind: str) -> bool:
    if isinstance(cell, dict):
        return any(_holds_media(cell.get(key), kind) for key in ("bytes", "path", "url"))
    if isinstance(cell, bytes):
        return kind == "image" and cell.startswith((b"\x89PNG", b"\xff\xd8\xff", b"RIFF", b"GIF8"))
    if not isinstance(cell, str):
        return False
    return cell.startswith(f"data:{kind}/") or (len(cell) < _MAX_PATH and bool(_MEDIA_FILE[kind].search(cell)))


def unread_options(record: dict[str, Any], answer: Any, prompt: str) -> Iterator[str]:
    """Yields a warning if the answer is an option's letter or index, and the options are in a column only."""
    for name in ("options", "choices"):
        if name in record and isinstance(options := parse_nested(record[name]), list) and len(options) > 1:
            texts = list(map(str, options))
            names_one = re.fullmatch(r"[A-J]|\d", str(answer)) and str(answer) not in texts
            if names_one and not all(text.strip() in prompt for text in texts) and not _LISTS_OPTIONS.search(prompt):
                yield f"The model does not see the column {name}, from which the answer picks. Put it in the prompt."


def unsupported_columns(columns: dict[str, Any], has_episodes: bool) -> Iterator[str]:
    """Yields a warning for each column that asks for something that the job does not do, such as playing audio."""
    reasons = _UNSUPPORTED | (_OF_EPISODES if has_episodes else _OF_SINGLE_REPLIES)
    for column, cell in columns.items():
        if (name := str(column).strip().lower()) in reasons and cell and not is_blank(cell) and cell not in _UNSET:
            yield f"The column {name} has no effect: {reasons[name]}."
