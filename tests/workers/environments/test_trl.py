import pytest
from PIL import Image

from tests.support.turns import call, row_of, turn
from workers.environments.messages import Message, StepResult

COUNTER = '''
    import time
    from PIL import Image

    class Counter:
        def __init__(self, weight=1):
            self.weight, self.asked = weight, 0

        def reset(self, start, opening=None, image=None, **kwargs):
            self.value = start
            return eval(opening) if opening else None

        def step(self, times: int, plus: int) -> int:
            """Changes the value.

            Args:
                times: The factor.
                plus: What is added.
            """
            time.sleep(0.01 * plus)
            self.value = self.value * times + plus
            return self.value

        async def get_reward(self):
            self.asked += 1
            return self.weight * self.value / self.asked

        def _private(self):
            pass
'''
RED = Image.new("RGB", (40, 30), "red")


@pytest.fixture(scope="module")
def sandbox(start, write):
    path = write("counter.py", COUNTER)
    return start(environment=f"{path}:Counter", environment_kwargs={"weight": 2}, max_parallel_calls=2)


def test_public_methods_are_the_tools(sandbox):
    (schema,) = sandbox.info.tool_schemas
    assert (schema["function"]["name"], schema["function"]["parameters"]["required"]) == ("step", ["times", "plus"])
    assert sandbox.info.has_reset and sandbox.info.adds_to_score and sandbox.info.scores_at_end


@pytest.mark.parametrize(
    ("opening", "added"),
    [(None, ()), ("' <image>'", (" <image>",)), ("[{'type': 'image', 'image': image}]", (RED,))],
)
def test_what_reset_returns_ends_the_prompt(sandbox, opening, added):
    messages = [("system", "Count."), ("user", "In <image>, how many?")]
    prompt = sandbox.reset(0, row_of(sandbox, columns={"start": 1, "opening": opening}, messages=messages))
    sandbox.end(0)
    assert prompt == (Message("system", ("Count.",)), Message("user", ("In ", RED, ", how many?", *added)))


@pytest.mark.parametrize(
    ("episode", "last"), [(1, turn("Done.")), (2, turn(call("step", times=0, plus=0), is_last=True))]
)
def test_calls_run_in_order_and_the_reward_is_asked_once(sandbox, episode, last):
    row = row_of(sandbox, columns={"start": 3})
    sandbox.reset(episode, row)
    result = sandbox.step(episode, row, turn(call("step", times=1, plus=2) + call("step", times=2, plus=0)))
    assert ([message.parts for message in result.messages], result.reward) == ([("5",), ("10",)], None)
    assert sandbox.step(episode, row, last) == StepResult(reward=20)


def test_a_row_with_a_video_is_refused(sandbox):
    assert "has a video" in sandbox.reset(3, row_of(sandbox, columns={"start": 1}, videos=["a.mp4"])).message
