"""The examples of docs/tools.md."""

import re

import pytest
from PIL import Image

from tests.support.turns import call, row_of, turn
from workers.environments.messages import Message, StepResult
from workers.own_packages import ROOT

PAGE = (ROOT / "docs/tools.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def files(write):
    examples = re.findall(r"as\s`(\w+\.\w+)`[^`]*(?:`[^`]+`:)?\n\n```\w+\n(.*?)```", PAGE, re.DOTALL)
    assert len(examples) == len(re.findall("```(python|yaml)", PAGE))
    return {name: write(name, code) for name, code in examples}


def test_the_tools(start, files):
    sandbox = start(tools=[files["paint.py"] + ":swatch"], tool_config_path=files["tools.yaml"])
    row = row_of(sandbox, extra_info={"tools_kwargs": {"check": {"create_kwargs": {"ground_truth": "7"}}}})
    shown = sandbox.step(0, row, turn(re.search("```text\n(.*?)```", PAGE, re.DOTALL)[1]))
    assert shown.messages == (Message("tool", (Image.new("RGB", (56, 56), "teal"), "This is teal.")),)
    checked = [sandbox.step(0, row, turn(call("check", answer=answer))) for answer in "67"]
    assert [(result.calls[0].reward, result.info) for result in checked] == [(0, {"checks": 1}), (1, {"checks": 2})]


def test_the_environment(start, files):
    sandbox = start(environment=files["peek.py"] + ":Peek", environment_kwargs={"cost": 0.2})
    half = Message("user", (Image.new("RGB", (20, 30), "red"),))
    assert sandbox.step(0, row_of(), turn("left")) == StepResult((half,), -0.2, False)
    assert sandbox.step(0, row_of(), turn("7", 2)) == StepResult(reward=1)
