"""Finds the tool calls in a turn's text."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from workers.environments.messages import Schema

_FUNCTION = re.compile(r"<function=([^<>]*)>")
_PARAMETER = re.compile(r"<parameter=([^<>]*)>")
_TYPES: dict[str, Any] = {"integer": int, "number": int | float, "boolean": bool, "array": list, "object": dict}


class Call(NamedTuple):
    name: str
    arguments: Any  # A dict, unless the model wrote something else.


def parse_calls(text: str, form: str, schemas: Sequence[Schema]) -> list[Call]:
    """Returns a turn's calls, in order. A block that does not parse is skipped."""
    if form == "hermes":
        return [call for block in _blocks(text) if (call := _parse_hermes(block))]
    properties = {
        schema["function"]["name"]: (schema["function"].get("parameters") or {}).get("properties") or {}
        for schema in schemas
    }
    return [call for block in _blocks(text) for call in _parse_qwen3_coder(block, properties)]


def _blocks(text: str) -> Iterator[str]:
    """Yields what each closed `<tool_call>` holds."""
    for piece in text.split("</tool_call>")[:-1]:
        _, opening, block = piece.partition("<tool_call>")
        if opening:
            yield block


def _parse_hermes(block: str) -> Call | None:
    try:
        call = json.loads(block)
    except (ValueError, RecursionError):
        return None
    if not isinstance(call, dict) or not isinstance(call.get("name"), str) or "arguments" not in call:
        return None
    return Call(call["name"], call["arguments"])


def _parse_qwen3_coder(block: str, properties: dict[str, dict[str, Any]]) -> Iterator[Call]:
    for name, body in _elements(block, _FUNCTION, "</function>"):
        # The template writes each value on lines of its own.
        values = _elements(body, _PARAMETER, "</parameter>")
        texts = {key: value.removeprefix("\n").removesuffix("\n") for key, value in values}
        yield Call(name, {key: _cast(text, properties.get(name, {}).get(key)) for key, text in texts.items()})


def _elements(text: str, opening: re.Pattern[str], closing: str) -> Iterator[tuple[str, str]]:
    """Yields the name and the body of each element. One that is not closed ends where the next starts."""
    pieces = opening.split(text)
    for name, body in zip(pieces[1::2], pieces[2::2], strict=True):
        yield name.strip(), body.partition(closing)[0]


def _cast(text: str, schema: Any) -> Any:
    """Returns a parameter's value in a type that its schema allows, or else as text."""
    names = _type_names(schema)
    if text.strip() in ("null", "None") and ("null" in names or (names and "string" not in names)):
        return None
    is_truth = text.strip().lower() in ("true", "false")
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text.strip().lower() if is_truth else text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        value = list(value) if isinstance(value, tuple) else value
        if "integer" in names and "number" not in names and isinstance(value, float) and value.is_integer():
            value = int(value)
        if any(isinstance(value, _TYPES.get(name, ())) and is_truth == (name == "boolean") for name in names):
            return value
    return text


def _type_names(schema: Any) -> list[str]:
    if not isinstance(schema, dict):
        return []
    declared = schema.get("type") or []
    options = [name for option in schema.get("anyOf") or schema.get("oneOf") or () for name in _type_names(option)]
    return [*(declared if isinstance(declared, list) else [declared]), *options, *["null"] * ("nullable" in schema)]
