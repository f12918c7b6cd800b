"""Reads a record's prompt, which may be text or a chat in several spellings, into messages."""

import re
from dataclasses import dataclass, field
from typing import Any

from trainer.data.cells import is_blank, parse_nested
from trainer.data.errors import BadRow
from trainer.data.formats import CHAT_COLUMNS, Columns

Message = tuple[str, str]  # Role and text.

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "tool_response", "function", "function_response", "observation", "observations"), "tool"),
}
_CHAT_START = re.compile(r"""\s*\[\s*\{(?=.*?["'](role|from|human)["']\s*:)""", re.DOTALL | re.IGNORECASE)
_CHAT_TEXT = re.compile(r"""["'](content|value|assistant)["']\s*:""", re.IGNORECASE)
_PROSE_AFTER_LIST = re.compile(r"\}\s*\]\s*[^\s,}\])]")


@dataclass
class ParsedChat:
    """A prompt's messages, in which each image or video part has become an `<image>` or `<video>` placeholder."""

    messages: list[Message] = field(default_factory=list)
    media: dict[str, list[Any]] = field(default_factory=lambda: {"image": [], "video": []})  # Those parts' entries.
    reply: str | None = None  # The final assistant turn, which is not part of the prompt.


def chat_entries(columns: Columns, column: str) -> list[dict[str, Any]]:
    """Returns the messages in `column`. Text becomes a user message, after any turns in ms-swift's `history`."""
    cell = columns.record[column]
    if _is_message(message := parse_nested(cell) if _may_spell_message(cell) else cell):
        cell = [message]
    elif isinstance(cell, str):
        cell = _parse_chat(cell, column)
    if isinstance(cell, str):
        if column.strip().lower() == "instruction" and (extra := columns.value("input")) is not None:
            cell = f"{cell}\n{extra}"
        return [{"role": role, "content": text} for role, text in (*_history(columns.value("history")), ("user", cell))]
    entries: list[Any] = list(map(parse_nested, cell)) if isinstance(cell, list) else [None]
    if not all(isinstance(entry, dict) for entry in entries):
        raise BadRow("the prompt is neither text nor a list of messages")
    return entries


def read_chat(columns: Columns, column: str) -> ParsedChat:
    """Reads the prompt in `column`."""
    turns, chat = [turn for entry in chat_entries(columns, column) for turn in message_turns(entry)], ParsedChat()
    while turns and turns[-1][0] == "assistant":
        if (content := turns.pop()[1]) is not None and chat.reply is None:
            chat.reply = str(content) if isinstance(content, int | float) else content_text(content, ParsedChat())
    chat.messages = [(role, content_text(content, chat)) for role, content in turns]
    return chat


def apply_template(messages: list[Message], template: str | None) -> list[Message]:
    """Wraps the last user message in `data.prompt_template`, unless it already has the template's wording."""
    last = max((index for index, (role, _) in enumerate(messages) if role == "user"), default=None)
    if not template or last is None:
        return messages
    before, _, after = template.partition("{prompt}")
    text = messages[last][1]
    starts = (text.strip(), re.sub(r"^(<image>|<video>|\s)+", "", text))
    if any(start.startswith(before.strip()) for start in starts) and text.strip().endswith(after.strip()):
        return messages
    return [*messages[:last], ("user", template.replace("{prompt}", text)), *messages[last + 1 :]]


def _may_spell_message(cell: Any) -> bool:
    return isinstance(cell, str) and cell.lstrip().startswith("{") and bool(_CHAT_TEXT.search(cell))


def _is_message(cell: Any) -> bool:
    """Returns whether a cell is a single message, without a list around it."""
    return isinstance(cell, dict) and str(cell.get("role", cell.get("from"))).lower() in _ROLES


def _parse_chat(text: str, column: str) -> Any:
    """Parses a chat that is stored as JSON text or as a Python literal. Any other text is returned unchanged."""
    spells_chat = _CHAT_START.match(text) and _CHAT_TEXT.search(text)
    if not spells_chat and column.strip().lower() not in CHAT_COLUMNS:
        return text
    parsed = parse_nested(text)
    # A question about a list of messages goes on after the list.
    if spells_chat and isinstance(parsed, str) and not _PROSE_AFTER_LIST.search(text):
        raise BadRow("the prompt starts like a list of messages, but is neither valid JSON nor a Python literal")
    return parsed


def _history(cell: Any) -> list[Message]:
    """Returns the turns of a list of [question, reply] pairs. A `history` column of another shape is not a chat."""
    pairs = parse_nested(cell)
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        return []
    turns = [turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True)]
    return turns if all(isinstance(text, str) for _, text in turns) else []


def message_turns(entry: dict[str, Any]) -> list[tuple[str, Any]]:
    """Returns the role and content of a message, or of both halves of ShareGPT's `{human, assistant}` pair."""
    fields = {str(name).lower(): value for name, value in entry.items() if value is not None}
    role = fields.get("role") or fields.get("from")
    if role is None and (pair := {_ROLES.get(name): value for name, value in fields.items()}).get("user"):
        return [("user", pair["user"]), ("assistant", pair.get("assistant"))]
    if not isinstance(role, str):
        raise BadRow("a message lacks its role or its text")
    if (name := role.strip().lower().replace("-", "_")) not in _ROLES:
        raise BadRow(f"a message has the role {role!r:.50}; make it system, user, assistant or tool")
    return [(_ROLES[name], fields.get("content", fields.get("value")))]


def content_text(content: Any, chat: ParsedChat) -> str:
    """Returns a message's text, and adds any media that its parts name to the chat."""
    if isinstance(content, list):
        return "".join(_part_text(part, chat) for part in content)
    if not isinstance(content, str):
        raise BadRow("a message lacks its role or its text")
    return content


def _part_text(part: Any, chat: ParsedChat) -> str:
    """Returns a content part's text or placeholder, and adds any media that it names to the chat."""
    if not isinstance(part, dict):
        raise BadRow("a part of a message is not text, an image or a video")
    # qwen-vl-utils needs no `type` where a key tells it.
    key = part.get("type") or next((key for key in ("image", "image_url", "video", "text") if part.get(key)), None)
    kind = str(key).removesuffix("_url")
    if kind == "text" and isinstance(part.get("text"), str):
        return part["text"]
    if kind not in chat.media:
        raise BadRow("a part of a message is not text, an image or a video")
    reference = part.get(key) or part.get("url") or part.get("path")
    options = {name: value for name, value in part.items() if name not in (key, "url", "path", "text", "index")}
    if not is_blank(reference):
        chat.media[kind].append(options | (reference if isinstance(reference, dict) else {kind: reference}))
    elif any(value is not None for name, value in options.items() if name != "type"):
        raise BadRow(f"a message's {kind} part has options but no {kind}; put them in the entry of the {kind}s column")
    return f"<{kind}>"
