"""Makes up a tool call from the tool's schema, and writes it as a model would."""

import json
from typing import Any

from workers.environments.messages import Schema

_BY_TYPE: dict[str, Any] = {"integer": 1, "number": 1.0, "boolean": True, "string": "1"}
_MAX_ITEMS = 16
_BOX = "bbox_2d"  # Qwen's name for a box, which the zoom tools take.


def made_up_arguments(schema: Schema, box_extent: tuple[int, int]) -> dict[str, Any]:
    """Returns a value for each required parameter. A box is the middle of a picture with this bottom and right edge."""
    parameters = _as_dict(schema["function"].get("parameters"))
    arguments = _required(parameters)
    if _as_dict(_as_dict(parameters.get("properties")).get(_BOX)).get("type") == "array":
        bottom, right = box_extent
        arguments[_BOX] = [right // 4, bottom // 4, right * 3 // 4, bottom * 3 // 4]
    return arguments


def written_call(name: str, arguments: dict[str, Any], form: str) -> str:
    """Returns the call in the `multi_turn.format` named `form`."""
    body = json.dumps({"name": name, "arguments": arguments})
    if form == "qwen3_coder":
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
        parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
        body = f"<function={name}>\n{parameters}</function>"
    return f"<tool_call>\n{body}\n</tool_call>"


def _required(schema: dict[str, Any]) -> dict[str, Any]:
    properties = _as_dict(schema.get("properties"))
    return {str(name): _value(properties.get(str(name))) for name in _as_list(schema.get("required"))}


def _value(schema: Any) -> Any:
    """Returns a value that a JSON schema allows, as far as its usual keywords go."""
    schema = _as_dict(schema)
    given = [schema.get("const"), schema.get("default"), *_as_list(schema.get("enum") or schema.get("examples"))]
    if values := [value for value in given if value is not None]:
        return values[0]
    options = map(_as_dict, _as_list(schema.get("anyOf") or schema.get("oneOf")))
    if option := next((option for option in options if option.get("type") != "null"), None):
        return _value(option)
    kind = next((str(name) for name in _as_list(schema.get("type")) if name != "null"), "string")
    if kind == "object":
        return _required(schema)
    if kind == "array":
        count = min(max(1, int(_number(schema, "minItems", 1))), _MAX_ITEMS)
        return list(map(_value, _as_list(schema.get("prefixItems")) or [schema.get("items")] * count))
    if kind in ("integer", "number"):
        return min(max(_BY_TYPE[kind], _number(schema, "minimum", 1)), _number(schema, "maximum", float("inf")))
    return _BY_TYPE.get(kind, _BY_TYPE["string"])


def _number(schema: dict[str, Any], keyword: str, default: float) -> float:
    return value if isinstance(value := schema.get(keyword), int | float) else default


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
