import json
import os

import pytest
import torch

from tests.support.comparison import assert_same_run
from tests.support.runs import ACTOR, MODEL, Run, read_lines
from tests.support.samples import RECORDS, write_records
from trainer.main_ppo import main


def test_what_a_run_leaves(train, capsys):
    run = train({f"{ACTOR}.use_kl_loss": True, "trainer.total_training_steps": 2})
    assert set(os.listdir(run.folder)) == {
        "config.yaml",
        "manifest.json",
        "metrics.jsonl",
        "samples",
        "report.html",
        "final",
        "rollouts",
    }
    manifest = json.loads((run.folder / "manifest.json").read_text())
    assert manifest["format_version"] == 1
    assert manifest["versions"]["torch"] == torch.__version__.split("+")[0]
    assert [(worker["role"], worker["rank"], worker["pid"]) for worker in manifest["workers"]] == [
        (role, 0, os.getpid()) for role in ("reward", "rollout", "actor", "ref")
    ]
    lines, record = run.rollouts(2), run.metrics[1]
    assert " ".join(lines[0]) == (
        "step row group input output gts score prompt_ids response_ids response_mask rollout_log_probs "
        "rewards reward_details reasoning"
    )
    assert (lines[0]["step"], lines[0]["gts"]) == (2, "7")
    assert record["critic/score/max"] == max(line["score"] for line in lines)
    assert record["response_length/mean"] == sum(len(line["response_ids"]) for line in lines) / 12
    assert record["response_length/clip_ratio"] == sum(len(line["response_ids"]) == 8 for line in lines) / 12
    assert f"step 2/2 | reward {record['critic/score/mean']:.3f}" in capsys.readouterr().out


def test_without_the_console_logger_steps_are_not_printed(train, capsys):
    assert len(train({"trainer.logger": "[]"}).metrics) == 1
    assert "step 1/1" not in capsys.readouterr().out


def test_config_yaml_repeats_the_run_and_the_earlier_one_is_kept(train):
    run = train({"trainer.seed": 5})
    files = {name: (run.folder / name).read_bytes() for name in ("metrics.jsonl", "final/model.safetensors")}
    lines = run.rollouts()
    assert main([f"recipe={run.folder}/config.yaml"]) == 0
    assert (run.folder / "final/model.safetensors").read_bytes() == files["final/model.safetensors"]
    assert len(run.metrics) == 1
    earlier = run.folder / "earlier" / "1"
    assert {name: (earlier / name).read_bytes() for name in files} == files
    assert Run(earlier).rollouts() == lines == read_lines(run.folder / "rollouts" / "1.jsonl")


@pytest.mark.parametrize("is_hydras_way", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_config_yaml_repeats_the_run_into_a_new_folder(train, one_step, tmp_path, is_hydras_way):
    """One folder of dumps is inside the run's, and one is not."""
    changes = {"trainer.seed": 5, "trainer.save_freq": 1, "data.val_files": one_step["data.train_files"]}
    run, again = train({**changes, "trainer.validation_data_dir": tmp_path / "answers"}), Run(tmp_path / "again")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    hydras = ["--config-path", str(run.folder), "--config-name=config"]
    way = hydras if is_hydras_way else [f"recipe={run.folder}/config.yaml"]
    assert main([*way, "-c", "job"]) == 0
    assert main([*way, f"trainer.default_local_dir={again.folder}"]) == 0
    assert_same_run(again, run)
    assert (again.folder / "validation_data/0.jsonl").read_bytes() == before[tmp_path / "answers/0.jsonl"]
    others = (file for file in tmp_path.rglob("*") if file.is_file() and again.folder not in file.parents)
    assert {file: file.read_bytes() for file in others} == before


@pytest.mark.slow
def test_a_run_does_not_replace_its_own_starting_model(train, refused):
    folder = train().folder
    assert "Change trainer.default_local_dir" in refused(
        {f"{MODEL}.path": folder / "final", "trainer.default_local_dir": folder}
    )
    refused({"algorithm": "ppo", "critic.model.path": folder / "final", "trainer.default_local_dir": folder})
    assert (folder / "final" / "model.safetensors").exists()


def test_a_folder_that_cannot_be_written(refused, tmp_path):
    (tmp_path / "file").touch()
    assert "Choose another folder" in refused({"trainer.default_local_dir": tmp_path / "file"})


def test_secrets_stay_out_of_the_folder(train, capsys):
    keywords = {
        "api_key": "hunter2",
        "judge.HF_TOKEN": "hunter2",
        "url": "'https://me:hunter2@judge.invalid'",
        "style": "terse",
    }
    run = train({f"reward.custom_reward_function.reward_kwargs.{key}": value for key, value in keywords.items()})
    assert not [file for file in run.folder.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]
    saved = (run.folder / "config.yaml").read_text()
    assert "style: terse" in saved
    assert "prompt_key: prompt" in saved
    assert main([f"recipe={run.folder}/config.yaml"]) == 2
    assert "by typing what the saved config shows as <hidden>" in capsys.readouterr().err


def test_a_failed_run_keeps_its_error_and_gets_a_report_if_that_can_be_written(train, tmp_path, capsys, caplog):
    (tmp_path / "loss.py").write_text("def broken(inputs, config):\n    raise KeyError('no such thing')")
    failing = {"actor_rollout_ref.actor.policy_loss.loss_mode": f"{tmp_path}/loss.py:broken"}
    failing["data.val_files"] = write_records(tmp_path / "val.parquet", RECORDS)
    run = train(failing, status=1)
    assert "Accuracy: tests" in (run.folder / "report.html").read_text()
    capsys.readouterr()
    (run.folder / f".report.html.{os.getpid()}.partial").symlink_to("/dev/full")
    train(failing, status=1, into=run)
    assert "no such thing" in capsys.readouterr().err and "Cannot write the report" in caplog.text
