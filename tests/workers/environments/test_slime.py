import pytest
from PIL import Image

from tests.support.turns import row_of, turn
from workers.environments.messages import Message, StepResult

MODULE = """
    from examples.geo3k_vlm_multi_turn.base_env import BaseInteractionEnv
    from slime.utils.types import Sample

    class Guess(BaseInteractionEnv):
        def reset(self):
            self.tries = 0
            return {"obs_str": "unused"}, {}

        def step(self, text):
            self.tries += 1
            self.sample.metadata["tries"] = self.tries % 2
            crop = self.sample.multimodal_inputs["images"][0].crop((0, 0, self.args.side, 1))
            hint = f"{self.sample.metadata['hint']} {self.tries}/{self.args.max_turns}"
            return {"obs_str": hint, "multi_modal_data": {"image": [crop]}}, text == self.sample.label, {}

    def build_env(sample: Sample, args):
        env = Guess()
        env.sample, env.args = sample, args
        return env
"""
ROW = row_of(columns={"metadata": {"hint": "higher", "tries": 0}})


def test_a_file(start, write):
    sandbox = start(environment=write("guess.py", MODULE), environment_kwargs={"side": 2}, max_user_turns=4)
    assert not (sandbox.info.has_reset or sandbox.info.adds_to_score)
    observation = Message("user", (Image.new("RGB", (2, 1), "red"), "higher 1/5"))
    assert sandbox.step(0, ROW, turn("3")) == StepResult((observation,), done=False, info={"tries": 1})
    assert sandbox.step(0, ROW, turn("7", 2)) == StepResult(info={"tries": 0})


@pytest.mark.parametrize("name", ["pkg://games:guess", "games.guess:build_env"])
def test_a_module_with_its_own_format_and_limit(start, write, monkeypatch, name):
    own = MODULE + "\n    format_observation = lambda obs: {'role': 'tool', 'content': obs['obs_str']}"
    monkeypatch.syspath_prepend(write("games/guess.py", own).removesuffix("/games/guess.py"))
    sandbox = start(environment=name, environment_kwargs={"side": 2, "max_turns": 2})
    assert sandbox.step(0, ROW, turn("3")).messages == (Message("tool", ("higher 1/2",)),)
    assert sandbox.step(0, ROW, turn("4", 2)).done
