"""Run folders that earlier releases wrote still resume, export and report. `record.py` says how they were made."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from tests.support.comparison import BOUND, assert_same_weights, without_timings
from tests.support.ranks import run_on_forked_ranks
from tests.support.runs import MODEL, Run, load_weights, run_inline
from trainer import export
from trainer.report import __main__ as report

FOLDERS = sorted(file.parent for file in Path(__file__).parent.glob("*/*/manifest.json"))
pytestmark = pytest.mark.parametrize("original", FOLDERS, ids=lambda folder: f"{folder.parent.name}-{folder.name}")


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def test_it_resumes_to_the_step_that_the_release_took(original, folder):
    release, expected = original.parent, Run(original)
    shutil.rmtree(folder / "final")
    moved = {"recipe": original / "config.yaml", f"{MODEL}.path": release / "model"}
    moved |= {"reward.custom_reward_function.path": release / "reward.py", "data.train_files": release / "rows.parquet"}
    moved |= {"data.val_files": release / "rows.parquet"} if original.name == "full" else {}
    run = (run_on_forked_ranks if original.name == "async" else run_inline)(folder, moved)
    assert run.status == 0 and len(run.gradients) == 1

    for line, recorded in zip(run.rollouts(2), expected.rollouts(2), strict=True):
        assert line["rollout_log_probs"] == pytest.approx(recorded.pop("rollout_log_probs"), abs=BOUND)
        assert {name: line[name] for name in recorded} == recorded
    assert run.metrics[:-1] == expected.metrics[:-1]
    assert run.metrics[-1].keys() >= expected.metrics[-1].keys()
    (recorded,) = without_timings(expected.metrics[-1:])
    assert {name: run.metrics[-1][name] for name in recorded} == pytest.approx(recorded, rel=1e-3, abs=BOUND)
    assert_same_weights(run.weights(), expected.weights())


def test_its_checkpoint_exports_as_one_step_from_the_start(original, folder, tmp_path):
    base = original.parent / "model"
    assert export.main([str(folder / "global_step_1"), str(tmp_path / "out"), "--base", str(base)]) == 0
    exported, start = load_weights(tmp_path / "out"), load_weights(base)
    if original.name == "lora":
        adapter = safetensors.torch.load_file(tmp_path / "out/adapter/adapter_model.safetensors")
        moves = [own for name, own in adapter.items() if ".lora_B" in name]  # They start at zero.
        assert any(not torch.equal(exported[name], start[name]) for name in start)
    else:
        moves = [exported[name] - start[name] for name in start]
    # AdamW's first step moves a weight by the learning rate at most, beside its decay.
    assert max(move.abs().max().item() for move in moves) == pytest.approx(1e-3, rel=0.02)


def test_it_gets_a_report(original, folder):
    (folder / "report.html").unlink()
    assert report.main([str(folder)]) == 0
    page = (folder / "report.html").read_text()
    assert "<svg" in page and "data:image/" in page
