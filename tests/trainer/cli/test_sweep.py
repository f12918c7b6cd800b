import json
import re

import pytest

from tests.support.runs import Run, as_arguments
from tests.support.trackers import wandb_sessions
from trainer.main_ppo import main


@pytest.fixture
def sweep(one_step, tmp_path, monkeypatch, capsys):
    """The exit status, and the table's rows."""
    monkeypatch.chdir(tmp_path)

    def run(changes):
        settings = {**one_step, "device": "cpu", "trainer.executor": "inline", "trainer.default_local_dir": "runs"}
        status = main(["-m", *as_arguments(settings | changes)])
        output = capsys.readouterr().out
        header, *rows = (re.split("  +", line) for line in output[output.rindex("\nrun  ") + 1 :].splitlines())
        return status, [dict(zip(header, row, strict=True)) for row in rows]

    return run


@pytest.mark.slow
def test_the_table_has_every_run_and_trackers_tell_them_apart(sweep, one_step, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    changes = {"trainer.logger": "[wandb]", "data.val_files": one_step["data.train_files"], "trainer.test_freq": 1}
    changes |= {"trainer.seed": "1,2", "reward.custom_reward_function.reward_kwargs.token": "hunter2"}
    status, rows = sweep({**changes, "trainer.total_training_steps": 2})
    assert status == 0
    for number, row in enumerate(rows):
        last = Run(tmp_path / f"runs/{number}").metrics[-1]
        (score,) = (value for name, value in last.items() if name.startswith("val-core/"))
        assert row == {
            "run": str(number),
            "status": "done",
            "steps": "2",
            "reward": f"{last['critic/score/mean']:.3f}",
            "validation": f"{score:.3f}",
            "folder": f"runs/{number}",
            "settings": f"trainer.seed={number + 1}",
        }
    first, second = (wandb_sessions(tmp_path / row["folder"])[0].run for row in rows)
    assert (first.display_name, second.display_name) == ("default-0", "default-1")
    assert first.run_id != second.run_id == json.loads((tmp_path / "runs/1/manifest.json").read_text())["run_id"]


def test_a_refused_run_shows_neither_an_earlier_runs_scores_nor_a_secret(sweep, tmp_path):
    (tmp_path / "runs/0").mkdir(parents=True)
    (tmp_path / "runs/0/metrics.jsonl").write_text('{"training/global_step": 9, "critic/score/mean": 1}\n')
    key = "reward.custom_reward_function.reward_kwargs.api_key"
    status, rows = sweep({"data.train_batch_size": 100, key: "hunter2,hunter3"})
    assert status == 2
    assert [(row["status"], row["steps"], row["reward"], row["settings"]) for row in rows] == [
        ("refused", "-", "-", "reward_kwargs.api_key=<hidden>")
    ] * 2
