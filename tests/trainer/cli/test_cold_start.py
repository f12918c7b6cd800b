"""`trainer.cold_start`: an SFT recipe that runs first, if the RL job's model is not there yet."""

import json

import pytest
import torch
import yaml

from tests.support.configs import compose_quickly
from tests.support.runs import ACTOR, MODEL, load_weights
from tests.support.samples import write_records
from tests.support.sft import ONE_TURN
from trainer.plan.__main__ import main as plan


@pytest.fixture
def two_stages(tmp_path, checkpoint):
    sft = {
        "defaults": [{"override /algorithm": "sft"}],
        "data": {"train_files": str(write_records(tmp_path / "chats.parquet", ONE_TURN)), "train_batch_size": 4},
        "actor_rollout_ref": {"model": {"path": str(checkpoint())}, "actor": {"optim": {"lr": 1e-3}}},
        "trainer": {"total_training_steps": 1},
    }
    (tmp_path / "sft.yaml").write_text(json.dumps(sft))
    return {"trainer.cold_start": tmp_path / "sft.yaml", f"{MODEL}.path": tmp_path / "sft/final"}


@pytest.mark.slow
def test_rl_starts_from_the_cold_start_which_runs_only_once(train, two_stages, tmp_path, checkpoint):
    run = train({**two_stages, f"{ACTOR}.optim.lr": 0, "trainer.seed": 7})
    base, after_sft = load_weights(checkpoint()), load_weights(tmp_path / "sft/final")
    assert all(torch.equal(weight, after_sft[name]) for name, weight in run.weights().items())
    assert not any(torch.equal(base[name], weight) for name, weight in after_sft.items() if "q_proj.weight" in name)
    saved = yaml.safe_load((tmp_path / "sft/config.yaml").read_text())["trainer"]
    assert (saved["seed"], saved["executor"]) == (7, "inline")

    (tmp_path / "chats.parquet").unlink()  # SFT could not run again without it.
    train(two_stages)


@pytest.mark.slow
def test_the_plan_checks_both_stages_and_trains_neither(one_step, two_stages, tmp_path, capsys):
    arguments = [f"{key}={value}" for key, value in {**one_step, **two_stages, "device": "cpu"}.items()]
    assert plan(arguments) == 0
    sft, rl = capsys.readouterr().out.split("==== The job")
    assert "Tokens with loss" in sft and "A step: 4 prompts" in rl
    assert not (tmp_path / "sft").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{MODEL}.path": "no/such-model"}, "can only write one called final"),
        ({"trainer.cold_start": "smoke"}, "must name a recipe with algorithm=sft"),
        ({"trainer.cold_start": "zoom_stf"}, "zoom_sft"),
        ({f"{ACTOR}.ppo_mini_batch_size": 3}, "ppo_mini_batch_size"),
    ],
)
def test_a_cold_start_that_cannot_make_the_model_is_refused(train, two_stages, tmp_path, changes, cause, capsys):
    train({**two_stages, **changes}, status=2)
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "sft").exists()


def test_a_relative_path_is_the_same_before_and_after_the_cold_start(tmp_path, monkeypatch):
    """Otherwise the same command would be refused as another run's once it has finished."""
    monkeypatch.chdir(tmp_path)
    arguments = ["device=cpu", "trainer.cold_start=sft.yaml", f"{MODEL}.path=runs/sft/final"]
    (before,) = compose_quickly(arguments, defer_conflicts=True)
    (tmp_path / "runs/sft/final").mkdir(parents=True)
    assert [before] == compose_quickly(arguments, defer_conflicts=True)
    assert before.trainer.cold_start == str(tmp_path / "sft.yaml")
