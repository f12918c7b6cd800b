import io

import numpy as np
import pytest
from PIL import Image

from conf.errors import ConfigError
from tests.support.turns import row_of, turn
from trainer.data.images import decode_image
from workers.environments.answers import InvalidAnswer, read_image, read_info
from workers.environments.messages import Message, StepResult

# Each turn's text is an expression for what `step` returns.
ECHO = """
    import numpy as np
    from PIL import Image

    class Text(str):
        pass

    class Picture(Image.Image):
        pass

    def picture():
        image = Image.new("RGB", (2, 1), "blue")
        image.__class__, image.info["own"] = Picture, Text("x")
        return image

    class Echo:
        def __init__(self, row, size):
            self.row, self.size = row, size

        def reset(self):
            raise AssertionError

        async def step(self, text):
            return eval(text)

    class Stepless:
        def __init__(self, row):
            pass
"""


@pytest.fixture(scope="module")
def path(write):
    return write("echo.py", ECHO)


@pytest.fixture(scope="module")
def answer(start, path):
    sandbox = start(environment=f"{path}:Echo", environment_kwargs={"size": 3})
    assert not (sandbox.info.has_reset or sandbox.info.adds_to_score or sandbox.info.tool_schemas)

    def step(text, is_last=False, **row):
        result = sandbox.step(0, row_of(**row), turn(text, is_last=is_last))
        sandbox.end(0)
        return result

    return step


def test_the_row_has_its_columns_first_and_its_pictures(answer):
    row = {"columns": {"answer": "own", "images": "x", "level": 1}, "extra_info": {"level": 2, "seed": 5}}
    (message,) = answer("repr({**self.row, 'images': self.row['images'][0].size}), self.size, False", **row).messages
    assert eval(message.parts[0]) == {
        "answer": "own",
        "level": 1,
        "seed": 5,
        "extra_info": {"level": 2, "seed": 5},
        "data_source": "shapes",
        "messages": [{"role": "user", "content": "<image>How many?"}],
        "images": (40, 30),
    }


@pytest.mark.parametrize(
    "messages",
    [
        "[{'role': 'user', 'content': [{'type': 'text', 'text': Text('a')}, {'type': 'image', 'image': picture()}]}]",
        "{'role': Text('user'), 'content': ['a', picture()]}",
        "['a', picture()]",
    ],
)
def test_an_observation_comes_as_plain_classes_in_its_order(answer, messages):
    result = answer(f"{messages}, np.float32(self.size), np.False_")
    assert result == StepResult((Message("user", ("a", Image.new("RGB", (2, 1), "blue"))),), 3.0, False)
    assert (type(result.reward), type(result.done)) == (float, bool)


def test_nothing_is_appended_at_the_end_but_the_reward_counts(answer):
    assert answer("object(), 1, True") == StepResult(reward=1)
    assert answer("'again', 2, False", is_last=True) == StepResult(reward=2)


@pytest.mark.parametrize(
    ("returned", "expected"),
    [
        ("None", "step() returned None. Return (messages, reward, done)."),
        ("'a', 0, False, {}", "Return (messages, reward, done)."),
        ("'a', float('nan'), True", "the reward nan. Return a finite number"),
        ("'a', '1', False", "the reward '1'"),
        ("'a', 0, 'no'", "'no' as done"),
        ("[], 0, False", "no message, yet is not done"),
        ("{'role': 'assistant', 'content': 'a'}, 0, False", '"role": "user" or "tool"'),
        ("{'role': 'user', 'content': 5}, 0, False", "A message's content is text, or a list"),
        ("[{'type': 'image', 'image': np.zeros((2, 2))}], 0, False", "Return a PIL image."),
        ("[{'type': 'image', 'image': 'no-such.png'}], 0, False", "an image that cannot be read"),
    ],
)
def test_a_bad_answer_says_what_was_expected(answer, returned, expected):
    failure = answer(returned)
    assert failure.kind == "invalid" and expected in failure.message


def test_a_lone_surrogate_does_not_get_through(answer):
    assert answer("'a' + chr(0xDC80), 0, False").messages[0].parts == ("a\ufffd",)
    assert answer("getattr(self, chr(0xDC80))").message.encode().endswith(b"'\\udc80'")


def transparent_palette():
    image = Image.new("P", (2, 2), 0)
    image.info["transparency"] = 0
    return image


@pytest.mark.parametrize(
    "image",
    [
        Image.new("RGBA", (2, 2), (200, 0, 0, 100)),
        Image.new("LA", (2, 2), (10, 0)),
        transparent_palette(),
        Image.new("CMYK", (2, 2), (0, 50, 100, 10)),
        Image.fromarray(np.array([[0, 1000], [2000, 4000]], np.uint16)),
        Image.fromarray(np.array([[0, 0.25], [0.5, 1]], np.float32)),
    ],
    ids=lambda image: image.mode,
)
def test_a_picture_becomes_rgb_as_a_rows_would(image):
    image.save(file := io.BytesIO(), "PNG" if image.mode == "P" else "TIFF")
    assert read_image(image, row_of()).tobytes() == decode_image(file.getvalue()).tobytes()


def test_info_keeps_what_json_can_hold():
    info = {1: np.arange(2), "nan": float("nan"), "flag": np.True_, "picture": [Image.new("L", (1, 1))]}
    assert read_info(info, "info") == {"1": [0, 1], "nan": None, "flag": True}
    with pytest.raises(InvalidAnswer, match="Return a dict"):
        read_info([1], "info")


@pytest.mark.parametrize(
    ("name", "message"),
    [(":Echo", "missing a required argument: 'size'"), (":Stepless", "has no method step"), ("", "has no build_env")],
)
def test_refusals(start, path, name, message):
    with pytest.raises(ConfigError, match=message):
        start(environment=path + name)
