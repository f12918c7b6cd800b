"""Reads a whole conversation for SFT: its assistant turns, with their tool calls and their weights in the loss."""

import json
import math
from dataclasses import dataclass, field, replace
from typing import Any

from trainer.data.cells import is_blank, parse_nested
from trainer.data.chats import ParsedChat, content_text, message_turns
from trainer.data.errors import BadRow

_CALL_ROLES = ("tool_call", "function_call")
_SWITCHES = ("loss", "step_loss_mask")  # ms-swift's and slime's.
_WEIGHTS = ("loss_scale", "weight")  # ms-swift's and OpenAI's.
_TRUTHS = {"true": 1, "false": 0}


@dataclass(frozen=True)
class Reply:
    """What an assistant's turn has besides its text."""

    calls: tuple[dict[str, Any], ...] = ()
    weight: float | None = None  # None if the row leaves it to the job.


@dataclass
class Conversation(ParsedChat):
    """A chat whose `messages` include its last assistant turn."""

    replies: list[Reply] = field(default_factory=list)  # One for each assistant message.

    def add(self, entry: dict[str, Any], has_padding: bool) -> None:
        """Appends a message. `has_padding` says that a null field may only be there because another row has it."""
        fields = {str(name).strip().lower(): value for name, value in entry.items() if value is not None}
        if str(fields.get("role", fields.get("from"))).strip().lower().replace("-", "_") in _CALL_ROLES:
            calls = _calls(fields.get("content", fields.get("value")), has_padding)
            if not calls:
                raise BadRow("a tool_call message is empty")
            return self.add_reply("", Reply(calls, _weight(fields)))
        for role, content in message_turns(entry):
            if role != "assistant":
                is_data = role == "tool" and isinstance(content, dict | int | float)
                self.messages.append((role, as_json(content) if is_data else content_text(content, self)))
                continue
            calls = _calls(fields.get("tool_calls") or fields.get("function_call"), has_padding)
            self.add_reply(_reply_text(content, fields.get("reasoning_content")), Reply(calls, _weight(fields)))

    def add_reply(self, text: str, reply: Reply) -> None:
        """Appends an assistant message. One that follows another continues its turn, as ms-swift's tool calls do."""
        if self.messages and self.messages[-1][0] == "assistant":
            (_, before), earlier = self.messages.pop(), self.replies.pop()
            weights = {weight for weight in (earlier.weight, reply.weight) if weight is not None}
            if len(weights) > 1:
                raise BadRow("two messages of one assistant turn have different weights in the loss")
            if earlier.calls and text:
                raise BadRow("the assistant goes on after a tool call, without the tool's answer")
            text, reply = (
                before + text,
                replace(reply, calls=earlier.calls + reply.calls, weight=max(weights, default=None)),
            )
        self.messages.append(("assistant", text))
        self.replies.append(reply)


def read_tools(cell: Any, has_padding: bool) -> str | None:
    """Returns a `tools` cell as JSON in OpenAI's form, or None if it offers none."""
    schemas = []
    for tool in _objects(cell, "its tools"):
        tool = _without_nulls(tool) if has_padding else tool
        schemas.append(tool if "function" in tool else {"type": "function", "function": tool})
        if not isinstance(function := schemas[-1]["function"], dict) or not isinstance(function.get("name"), str):
            raise BadRow("one of its tools has no name")
    return as_json(schemas) if schemas else None


def read_number(name: str, cell: Any) -> float:
    """Reads a switch or a weight, which a spreadsheet may have turned into text."""
    try:
        number = float(_TRUTHS.get(cell.strip().lower(), cell) if isinstance(cell, str) else cell)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise BadRow(f"its {name} is {cell!r:.50}; make it true, false or a number that is not negative")
    return number


def as_json(value: Any) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False)
        text.encode()
    except (TypeError, ValueError) as error:
        raise BadRow(f"a tool, a call or a tool's answer cannot be written as JSON ({error})") from None
    return text


def _reply_text(content: Any, thoughts: Any) -> str:
    media = ParsedChat()
    text = "" if content is None else str(content) if isinstance(content, int | float) else content_text(content, media)
    if isinstance(content, list) and any(part.get("type") not in (None, "text") for part in content):
        raise BadRow("an assistant's message has an image or a video, which the model cannot write")
    if isinstance(thoughts, str) and thoughts.strip() and "</think>" not in text:
        return f"<think>\n{thoughts.strip()}\n</think>\n\n{text}"
    return text


def _weight(fields: dict[str, Any]) -> float | None:
    """Returns a message's weight in the loss, or None if it does not say."""
    numbers = {name: read_number(name, fields[name]) for name in _SWITCHES + _WEIGHTS if not is_blank(fields.get(name))}
    factors = (bool(number) if name in _SWITCHES else number for name, number in numbers.items())
    return float(math.prod(factors)) if numbers else None


def _calls(cell: Any, has_padding: bool) -> tuple[dict[str, Any], ...]:
    calls = []
    for call in _objects(cell, "a message's tool calls"):
        function = call["function"] if isinstance(call.get("function"), dict) else call
        given = function.get("arguments") or function.get("parameters") or {}
        arguments = parse_nested(_without_nulls(given) if has_padding else given)
        if not (isinstance(function.get("name"), str) and function["name"].strip() and isinstance(arguments, dict)):
            raise BadRow("a tool call needs a name, and arguments that are a JSON object")
        calls.append({"name": function["name"], "arguments": arguments})
    return tuple(calls)


def _objects(cell: Any, what: str) -> list[dict[str, Any]]:
    """Returns a cell's dictionaries. It may hold one or a list of them, and each level may be stored as text."""
    cell = parse_nested(cell)
    items = [] if is_blank(cell) else list(map(parse_nested, cell)) if isinstance(cell, list) else [cell]
    if not all(isinstance(item, dict) for item in items):
        raise BadRow(f"{what} are neither JSON objects nor text that spells them")
    return items


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
