import pytest

from tests.support.turns import call, row_of, turn
from workers.environments.messages import Message, StepResult, ToolCall

FUNCTIONS = '''
    import asyncio, os, sys, threading
    from PIL import Image

    BOTH = threading.Barrier(2, timeout=30)

    def add(a: int, b: int = 1) -> int:
        """Adds two numbers.

        Args:
            a: The first.
            b: The second.
        """
        return a + b

    async def evaluate(code: str):
        """Evaluates an expression.

        Args:
            code: The expression.
        """
        return await asyncio.to_thread(eval, code, globals())
'''


@pytest.fixture(scope="module")
def sandbox(start, write):
    path = write("functions.py", FUNCTIONS)
    return start(tools=[f"{path}:add", f"{path}:evaluate"], max_parallel_calls=2, max_tool_response_length=120)


def answer(sandbox, text, is_last=False, **row):
    result = sandbox.step(0, row_of(sandbox, **row), turn(text, is_last=is_last))
    sandbox.end(0)
    return result


def test_a_function_is_described_and_called(sandbox):
    schema = sandbox.info.tool_schemas[0]["function"]
    assert (schema["name"], schema["description"]) == ("add", "Adds two numbers.")
    assert schema["parameters"]["required"] == ["a"]
    expected = StepResult((Message("tool", ("5",)),), done=False, calls=(ToolCall("add"),))
    assert answer(sandbox, "Let me see. " + call("add", a=2, b=3)) == expected
    assert answer(sandbox, call("evaluate", code="'torch' in sys.modules")).messages[0].parts == ("False",)
