import pytest

from tests.support.turns import call
from workers.environments.parsers import parse_calls


def test_hermes_skips_blocks_that_do_not_parse():
    bad = ["{", "[1]", '{"name": "a"}', '{"name": 3, "arguments": {}}', "[" * 100_000]
    text = call("a", x=1) + "".join(f"<tool_call>{block}</tool_call>" for block in bad) + "</tool_call> and "
    assert parse_calls(text + call("b") + call("c")[:-1], "hermes", []) == [("a", {"x": 1}), ("b", {})]


def qwen(body, **properties):
    schema = {"function": {"name": "f", "parameters": {"properties": properties}}}
    return parse_calls(f"So:<tool_call>\n{body}\n</tool_call>", "qwen3_coder", [schema])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "  if a < b:\n    c\n", "  if a < b:\n    c\n"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "12.0", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "integer"}, "true", "true"),
        ({"type": "integer"}, "null", None),
        ({"type": "number"}, "1.5", 1.5),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "false", False),
        ({"type": "array"}, "[1, 2.5]", [1, 2.5]),
        ({"type": "array"}, "('a', 2)", ["a", 2]),
        ({"type": "object"}, '{"a": null}', {"a": None}),
        ({"type": ["string", "integer"]}, "7", 7),
        ({"anyOf": [{"type": "array"}, {"type": "null"}]}, "[]", []),
        (None, "7", "7"),
    ],
)
def test_qwen3_coder_casts_by_the_schema(schema, text, value):
    ((name, arguments),) = qwen(f"<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>", x=schema)
    assert (name, arguments, type(arguments["x"])) == ("f", {"x": value}, type(value))


def test_qwen3_coder_reads_several_and_unclosed_elements():
    body = "<function=f><parameter=x>1\n<parameter=y>b</parameter></function><function=g>"
    assert qwen(body, x={"type": "integer"}) == [("f", {"x": 1, "y": "b"}), ("g", {})]
    assert qwen('{"name": "f", "arguments": {}}') == []
