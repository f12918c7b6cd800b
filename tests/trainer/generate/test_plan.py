"""The plan of a generation agrees with the command, and counts no trainer."""

from pathlib import Path
from unittest import mock

import huggingface_hub.constants
import pytest

from tests.support import samples
from tests.support.configs import compose_quickly
from tests.support.plans import NO_DATA, run_plan
from tests.support.runs import MODEL, RANKS, ROLLOUT

CHECKPOINT = Path(__file__).parents[2] / "releases/8f5b900/full/global_step_1"


@pytest.fixture
def plan(settings, capsys):
    def run(changes):
        with mock.patch("trainer.plan.__main__.compose_command", lambda own, **_: compose_quickly(own.arguments, True)):
            return run_plan(capsys, settings | changes)

    return run


@pytest.mark.slow
def test_it_counts_the_rows_of_a_checkpoints_job_and_writes_nothing(plan, tmp_path):
    result = plan({f"{MODEL}.path": CHECKPOINT, f"{ROLLOUT}.n": 5, "data.output_path": tmp_path / "out/a.jsonl"})
    assert result.status == 0, result.err
    rows = len(samples.RECORDS)
    assert f"In all: {rows} rows, {5 * rows} responses." in result.section("Batches")
    assert f"come from {CHECKPOINT}," in result.section("Notes") and "actor " not in result.section("Layout")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("changes", [{}, {"generate.responses_key": "absent"}, {"generate.keep_best": 2}], ids=str)
def test_it_refuses_what_the_command_refuses(plan, generate, tmp_path, changes):
    if not changes:
        (tmp_path / "a.jsonl").write_text("mine")
    result = plan({"data.output_path": tmp_path / "a.jsonl", **changes})
    assert result.status == 2 and result.err == generate(changes, into="a.jsonl", status=2).printed


def test_a_checkpoints_folder_of_settings_is_no_model_to_train_or_to_plan_for(plan, refused):
    job = {f"{MODEL}.path": CHECKPOINT / "huggingface"}
    result = plan(job)
    assert result.status == 2 and "python -m trainer.export" in result.err
    assert "python -m trainer.export" in refused(job)


@pytest.mark.slow
def test_the_engine_alone_takes_the_memory(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    job = {"model": "qwen3vl_30b", "device": "gpu", RANKS: 1, "data.output_path": tmp_path / "a.jsonl", **NO_DATA}
    job |= {f"{ROLLOUT}.tensor_model_parallel_size": 1, "trainer.device_memory_gb": 80}
    short = run_plan(capsys, job)
    assert short.status == 2 and "The engine needs" in short.err
    result = run_plan(capsys, job | short.fixes[0])
    assert result.status == 0, result.err
    memory = result.memory("generation")
    assert memory["engine"] == pytest.approx(31.1e9 * 2 / 2**30, rel=0.01)
    assert memory["weights"] == memory["optimizer"] == 0 and "update" not in result.section("Memory")
