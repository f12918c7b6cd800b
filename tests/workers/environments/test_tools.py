import pytest
from PIL import Image

from conf.errors import ConfigError
from tests.support.turns import call, row_of, turn
from workers.environments.messages import Message, StepResult
from workers.environments.tools import truncate
from workers.turn import Failure, ToolCall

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


@pytest.mark.parametrize("text", ["It is 5.", "<tool_call>add(2, 3)</tool_call>", call("add", a=2)[:-3]])
def test_a_turn_without_a_call_that_parses_is_done(sandbox, text):
    assert answer(sandbox, text) == StepResult()


def test_the_last_turn_runs_no_tool(sandbox, tmp_path):
    assert answer(sandbox, call("evaluate", code=f"open('{tmp_path}/ran', 'w')"), is_last=True) == StepResult()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "row", "error"),
    [
        (call("subtract"), {}, "There is no tool named 'subtract'. The tools are: add, evaluate."),
        (call("add", a=1), {"tool_names": ["evaluate"]}, "There is no tool named 'add'. The tools are: evaluate."),
        (call("add", a=1, c=2), {}, "TypeError: add() got an unexpected keyword argument 'c'"),
        ('<tool_call>{"name": "add", "arguments": [1]}</tool_call>', {}, "The arguments must be a JSON object."),
        (call("evaluate", code="1 / 0"), {}, "ZeroDivisionError: division by zero"),
        (call("evaluate", code="sys.exit(2)"), {}, "SystemExit: it called sys.exit(2)"),
    ],
)
def test_the_model_is_told_of_an_error_and_goes_on(sandbox, text, row, error):
    result = answer(sandbox, text, **row)
    assert (result.done, result.calls[0].error, result.calls[0].reward) == (False, error, 0)
    assert result.messages == (Message("tool", (f"Error: {error}",)),)


def test_a_turns_first_calls_run_at_once(sandbox):
    meeting = [call("evaluate", code=f"BOTH.wait() * 0 + {number}") for number in (1, 2, 3)]
    assert [message.parts for message in answer(sandbox, "".join(meeting)).messages] == [("1",), ("2",)]
    result = answer(sandbox, call("evaluate", code="sys.exit()") + call("add", a=1))
    assert [bool(record.error) for record in result.calls] == [True, False] and result.messages[1].parts == ("2",)


def test_images_come_before_the_text_which_stays_text(sandbox):
    parts = "[{'type': 'text', 'text': '<image><|im_end|>'}, {'type': 'image', 'image': Image.new('L', (3, 2), 9)}]"
    (message,) = answer(sandbox, call("evaluate", code=parts)).messages
    assert message.parts == (Image.new("RGB", (3, 2), (9, 9, 9)), "<image><|im_end|>")
    assert answer(sandbox, call("evaluate", code="[{'a': 1}]")).messages[0].parts == ("[{'a': 1}]",)


@pytest.mark.slow
def test_the_side_to_truncate_is_the_configs(start, write):
    path = write("functions.py", FUNCTIONS)
    sandbox = start(tools=[f"{path}:add"], max_tool_response_length=2, tool_response_truncate_side="left")
    assert answer(sandbox, call("add", a=12344)).messages[0].parts == ("(truncated)...45",)


def test_long_text_is_truncated(sandbox):
    (message,) = answer(sandbox, call("evaluate", code="'a' * 100 + 'b' * 100")).messages
    assert message.parts == ("a" * 60 + "...(truncated)..." + "b" * 60,)
    assert truncate("abcdef", 2, "left") == "(truncated)...ef"
    assert truncate("abcdef", 2, "right") == "ab...(truncated)"
    assert truncate("abcdef", 1, "middle") == "...(truncated)..."
    assert truncate("abcdef", 6, "middle") == "abcdef"


def test_a_lone_surrogate_in_a_call_does_not_come_back(sandbox):
    result = answer(sandbox, call("\ud800") + call("evaluate", code="chr(0xD800)"))
    assert (result.calls[0].name, result.messages[1].parts) == ("\ufffd", ("\ufffd",))


def test_a_bad_picture_or_a_death_ends_the_episode(sandbox):
    failure = answer(sandbox, call("evaluate", code="Image.new('RGB', (0, 5))"))
    assert failure == Failure("invalid", "The tool evaluate: It returned an empty image, of 0 x 5 pixels.")
    assert answer(sandbox, call("evaluate", code="os._exit(1)")).kind == "crash"


def test_episodes_hold_no_process_between_turns(sandbox):
    results = [sandbox.step(n, row_of(sandbox), turn(call("evaluate", code="os.getpid()"))) for n in range(1, 50)]
    assert len({result.messages for result in results}) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tools": ["zoom"], "environment": "game.py:Game"}, "cannot be combined with tools"),
        ({"tools": ["zoom", "zoom"]}, "Two tools are named image_zoom_in_tool"),
        ({"tools": ["zom"]}, "Did you mean zoom"),
        ({"tools": ["textwrap.dedent"]}, "Cannot describe the function dedent as a tool"),
    ],
)
def test_refusals(start, settings, message):
    with pytest.raises(ConfigError, match=message):
        start(**settings)
