"""Recognises the row formats of verl, EasyR1, slime and ms-swift by their columns."""

from typing import Any

from trainer.data.errors import BadRow

Message = tuple[str, str]  # Role and text.

SWIFT_COLUMNS = ("messages", "conversations")
# Each tuple starts with the default of its config key, such as `data.prompt_key`.
PROMPT_COLUMNS = ("prompt", *SWIFT_COLUMNS, "problem", "question", "input")
IMAGE_COLUMNS = ("images", "image")
VIDEO_COLUMNS = ("videos", "video")
_ROLES = {"human": "user", "gpt": "assistant"}


def find_column(record: dict[str, Any], key: str, usual_columns: tuple[str, ...]) -> str | None:
    """Returns the name of the column to read, or None if the record has no value in it.

    If `key` is the default, `usual_columns[0]`, all of `usual_columns` are tried in order. Otherwise only `key` is
    tried.
    """
    for name in usual_columns if key == usual_columns[0] else (key,):
        if record.get(name) is not None:
            return name
    return None


def find_answer(record: dict[str, Any], answer_key: str | None) -> tuple[dict[str, Any], str] | None:
    """Returns the dictionary that holds the record's answer and its key there, or None if there is no answer."""
    # Where a row has both, ms-swift's rewards read `solution`; elsewhere that is the working and not the answer.
    plain = ("solution", "answer") if any(name in record for name in SWIFT_COLUMNS) else ("answer", "solution")
    for dotted in [answer_key] if answer_key else ("reward_model.ground_truth", *plain, "label"):
        *parents, name = [dotted] if dotted in record else dotted.split(".")
        holder: Any = record
        for parent in parents:
            holder = holder.get(parent) if isinstance(holder, dict) else None
        if isinstance(holder, dict) and holder.get(name) is not None:
            return holder, name
    return None


def read_messages(cell: Any) -> tuple[list[Message], dict[str, list[Any]]]:
    """Returns a chat's messages, and the images and videos that their content parts refer to, by kind.

    In the messages' text, each image or video part becomes an `<image>` or `<video>` placeholder.
    """
    if not isinstance(cell, list) or not cell or not all(isinstance(message, dict) for message in cell):
        raise BadRow("the prompt is neither text nor a list of messages")
    messages = []
    inline: dict[str, list[Any]] = {"image": [], "video": []}
    for message in cell:
        role = message.get("role") or message.get("from")
        content = message["content"] if message.get("content") is not None else message.get("value")
        if isinstance(content, list):
            content = "".join(_part_text(part, inline) for part in content)
        if not isinstance(role, str) or not isinstance(content, str):
            raise BadRow("a message lacks its role or its text")
        messages.append((_ROLES.get(role, role), content))
    return messages, inline


def _part_text(part: Any, inline: dict[str, list[Any]]) -> str:
    """Returns a content part's text or placeholder, and adds any media that it names to `inline`."""
    kind = str(part.get("type")).removesuffix("_url") if isinstance(part, dict) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return part["text"]
    if kind not in inline:
        raise BadRow("a part of a message is not text, an image or a video")
    if reference := part.get(part["type"]) or part.get("url") or part.get("path"):
        inline[kind].append({"video": reference, "fps": part["fps"]} if part.get("fps") else reference)
    return f"<{kind}>"
