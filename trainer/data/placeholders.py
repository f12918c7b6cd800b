"""Gives a row's messages one `<image>` or `<video>` placeholder for each of its images and videos."""

import re

from trainer.data.chats import Message
from trainer.data.errors import BadRow

IMG_TAG = re.compile(r"<img>([^<>\s](?:[^<>\n]*[^<>\s])?)</img>")


def take_img_tags(messages: list[Message]) -> tuple[list[Message], list[str]]:
    """Replaces each of Qwen-VL's `<img>a.png</img>` with a placeholder, and returns the paths too."""
    paths = [path for _, text in messages for path in IMG_TAG.findall(text)]
    return [(role, IMG_TAG.sub("<image>", text)) for role, text in messages] if paths else messages, paths


def match_placeholders(messages: list[Message], kind: str, count: int, may_complete: bool) -> list[Message]:
    """Returns the messages with exactly `count` placeholders for "image" or "video", or raises BadRow.

    If the messages have none, all go at the start of the first message that is not the system prompt. With
    `may_complete`, so do any that are missing. In a row without such media, a mention of the tag stays as it is.
    """
    found = sum(text.count(f"<{kind}>") for _, text in messages)
    if found == count or (not count and all(_only_mentions(kind, text) for _, text in messages)):
        return messages
    if found > count or (found and not may_complete):
        raise BadRow(f"the prompt has {found} <{kind}> placeholders, but the row has {count} {kind}s (data.{kind}_key)")
    first = next(index for index, (role, _) in enumerate(messages) if role != "system")
    role, text = messages[first]
    return [*messages[:first], (role, f"<{kind}>" * (count - found) + text), *messages[first + 1 :]]


def _only_mentions(kind: str, text: str) -> bool:
    """Returns whether the text has the tag only as markup that it talks about, and not where media is missing."""
    tag = f"<{kind}>"
    if tag not in text or re.search(rf"</{kind}>|[`'\"]{tag}|{tag}\s*(tags?\b|elements?\b|标签|元素)", text):
        return True
    # HTML's <video> is common in prose. A placeholder starts a line without a sentence going on, or has a line alone.
    return kind == "video" and not re.search(r"^\s*<video>(?! +[a-z])|<video>\Z", text, re.MULTILINE)
