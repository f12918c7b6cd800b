"""What a run's config does not tell: how its checkpoint was trained, and what its code files held."""

import json

import pytest

from tests.support.runs import ACTOR
from trainer.main_ppo import main as train_again
from trainer.report.__main__ import main

pytestmark = pytest.mark.slow


@pytest.fixture
def compare(tmp_path, capsys):
    def text(*folders):
        capsys.readouterr()
        assert main([*map(str, folders), "--out", str(tmp_path / "both.html")]) == 0
        return capsys.readouterr().out

    return text


def test_a_setting_from_before_a_resume_keeps_two_seeds_apart(train, compare):
    saving, three = {"trainer.save_freq": 1}, {"trainer.save_freq": 1, "trainer.total_training_steps": 3}
    still = train({**saving, f"{ACTOR}.optim.lr": 0})
    train({**saving, "trainer.total_training_steps": 2}, into=still)
    text = compare(train(three, into=still).folder, train({**three, "trainer.seed": 2}).folder)
    assert f"{ACTOR}.optim.lr up to step 1" in text and "band" not in text


def test_an_edited_reward_keeps_two_seeds_apart(train, compare, tmp_path):
    folders = []
    for seed in (1, 2):
        (tmp_path / "mine.py").write_text(f"def compute_score(**row): return {seed}")
        folders.append(train({"reward.custom_reward_function.path": tmp_path / "mine.py", "trainer.seed": seed}).folder)
    text = compare(*folders)
    assert "code fingerprints" in text and "band" not in text


def test_a_validations_config_repeats_it_on_the_same_checkpoint(train, one_step, tmp_path):
    run = train({"trainer.save_freq": 1})
    train({"trainer.val_only": True, "data.val_files": one_step["data.train_files"]}, into=run)
    config = run.folder / "validation_of_step_1" / "config.yaml"
    assert train_again([f"recipe={config}", f"trainer.default_local_dir={tmp_path / 'again'}"]) == 0
    manifest = json.loads((tmp_path / "again" / "manifest.json").read_text())
    assert manifest["resumed_from"] == str(run.folder / "global_step_1")
