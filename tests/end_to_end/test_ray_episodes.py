"""Episodes under real Ray, where the environment workers have processes of their own."""

import pytest
import torch
import transformers

from tests.support.comparison import BOUND
from tests.support.episodes import TURNS
from tests.support.oracle import model_class
from tests.support.processes import assert_all_ended, workers_of
from tests.support.runs import MODEL, RANKS, ROLLOUT, Run, as_arguments, command
from tests.support.samples import RECORDS, write_records
from tests.support.templates import CUSTOM
from tests.support.turns import call

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

# After the first checkpoint, its first call kills the worker that runs it.
TOOLS = '''
import json, os, pathlib, psutil
from verl.tools.function_tool import function_tool
HERE = pathlib.Path(__file__).parent

@function_tool
def add(first: int, second: int) -> int:
    """Adds two numbers.

    Args:
        first: One number.
        second: Another.
    """
    (HERE / f"{os.getpid()}.pid").touch()
    if (HERE / "ray/global_step_1").exists() and not (HERE / "killed").exists():
        (HERE / "killed").touch()
        workers = json.loads((HERE / "ray/manifest.json").read_text())["workers"]
        pids = [worker["pid"] for worker in workers if worker["role"] == "environment"]
        next(parent for parent in psutil.Process().parents() if parent.pid in pids).kill()
    return first + second
'''


def write_caller(folder, base):
    """Writes a model that often samples one of two added tokens, each of which spells a whole call."""
    model, processor = model_class(base).from_pretrained(base), transformers.AutoProcessor.from_pretrained(base)
    calls = [call("image_zoom_in_tool", bbox_2d=[100, 200, 700, 900]), call("add", first=3, second=4)]
    processor.tokenizer.add_tokens(calls)
    zoom, add = processor.tokenizer.convert_tokens_to_ids(calls)
    with torch.no_grad():  # One of two opposite directions has a large logit almost anywhere.
        model.lm_head.weight[zoom] *= 10
        model.lm_head.weight[add] = -model.lm_head.weight[zoom]
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def test_two_replicas_carry_tool_episodes_past_a_workers_death_and_equal_one_process(
    train, one_step, checkpoint, tmp_path
):
    (tmp_path / "tools.py").write_text(TOOLS)
    settings = {
        f"{MODEL}.path": write_caller(tmp_path / "model", checkpoint()),
        CUSTOM: "with_tools",
        "data.train_files": write_records(tmp_path / "rows.parquet", [RECORDS[0], RECORDS[3]] * 2),
        "data.max_prompt_length": 2000,
        "data.max_response_length": 600,
        f"{TURNS}.tools": "[zoom]",
        f"{TURNS}.function_tool_path": tmp_path / "tools.py",
        f"{TURNS}.max_assistant_turns": 3,
        f"{TURNS}.max_tokens_per_turn": 3,
        f"{ROLLOUT}.partial_tokens": 5,
        "rollout_correction": "token_is",
        "trainer.total_training_steps": 3,
        "trainer.save_freq": 1,
    }
    inline, run = train(settings), Run(tmp_path / "ray")
    said = "".join(line["output"] for step in (2, 3) for line in inline.rollouts(step))
    assert "This is the region" in said and "<tool_response>\n7\n" in said

    settings |= {"device": "cpu", RANKS: 2, "reward.num_workers": 1, "trainer.max_restarts": 1}
    settings |= {"trainer.default_local_dir": run.folder, "trainer.rollout_data_dir": run.folder / "rollouts"}
    result = command(*as_arguments(one_step | settings))
    assert result.returncode == 0, result.stderr
    assert "Restart 1 of 1, from step 1" in result.stderr and "start anew" not in result.stderr
    assert f"{TURNS}.max_concurrent" in result.stderr.partition(" died in generation")[2]
    for step, (actual, expected) in enumerate(zip(run.metrics, inline.metrics, strict=True), 1):
        assert actual.get("actor/grad_norm", 0) == pytest.approx(expected.get("actor/grad_norm", 0), rel=10 * BOUND)
        for line, other in zip(run.rollouts(step), inline.rollouts(step), strict=True):
            assert (line["response_ids"], line["score"]) == (other["response_ids"], other["score"])
            assert line["rollout_log_probs"] == pytest.approx(other["rollout_log_probs"], abs=10 * BOUND)
    assert_all_ended([*workers_of(run.folder), *({"pid": int(file.stem)} for file in tmp_path.glob("*.pid"))])
