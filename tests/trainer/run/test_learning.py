"""Every algorithm learns a task that needs the image: the same text, and a red or a blue picture."""

import json
import random
from pathlib import Path

import pytest
import transformers
import yaml
from PIL import Image

import conf
from tests.support import scores
from tests.support.engines import shift_native_positions
from tests.support.ranks import run_on_forked_ranks
from tests.support.runs import ACTOR, ROLLOUT, Run, as_arguments
from tests.support.samples import encoded, record, write_records
from trainer.main_ppo import main
from trainer.report.__main__ import main as report

pytestmark = pytest.mark.slow
ALGORITHMS = sorted(file.stem for file in Path(conf.__file__).parent.glob("algorithm/*.yaml"))
# GRPO learns in the last test, and test_algorithms_equal_oracle.py holds every algorithm to its formulas.
IN_CI = ("dapo", "ppo")


def write_task(file, rows, shuffled=False):
    chance = random.Random(file.name)
    answers = ["r", "b"] * (rows // 2)

    def picture(answer):
        strong, *weak = chance.randint(200, 255), chance.randint(0, 40), chance.randint(0, 40)
        colour = (strong, *weak) if answer == "r" else (*weak, strong)
        return {"bytes": encoded(Image.new("RGB", (64, 64), colour)), "path": None}

    pictures = [picture(answer) for answer in answers]
    if shuffled:
        chance.shuffle(pictures)
    return write_records(
        file, [record("<image>?", [image], answer) for image, answer in zip(pictures, answers, strict=True)]
    )


def task_settings(folder, algorithm, shuffled):
    return {
        "model": "tiny_qwen3vl",
        "algorithm": algorithm,
        "data.train_files": write_task(folder / "train.parquet", 512, shuffled),
        "data.val_files": write_task(folder / "val.parquet", 200, shuffled),
        **({"data.response_key": "reward_model.ground_truth"} if algorithm == "sft" else {}),
        "data.train_batch_size": 8,
        "data.val_batch_size": 200,
        "data.max_response_length": 1,
        f"{ROLLOUT}.n": 16,
        f"{ACTOR}.optim.lr": 1e-4,  # At 3e-4, ReMax often settles on one answer before it sees the colours.
        "critic.optim.lr": 1e-4,
        "algorithm.filter_groups.max_num_gen_batches": 2,
        "reward.functions": f"{scores.__file__}:exact_match",
        "reward.timeout_s": None,
        "trainer.total_training_steps": 70,
        "trainer.test_freq": 70,
        "trainer.val_before_train": False,
    }


def launch(folder, settings):
    return main(
        ["device=cpu", "trainer.executor=inline", f"trainer.default_local_dir={folder}", *as_arguments(settings)]
    )


def final_accuracy(folder, algorithm, shuffled):
    assert launch(folder, task_settings(folder, algorithm, shuffled)) == 0
    return Run(folder).metrics[-1]["val-core/tests/acc/mean@1"]


@pytest.mark.parametrize(
    "algorithm",
    [pytest.param(name, marks=[] if name in IN_CI else pytest.mark.exhaustive) for name in ALGORITHMS],
)
def test_it_learns_from_the_image(tmp_path, algorithm):
    assert final_accuracy(tmp_path, algorithm, shuffled=False) > 0.9


@pytest.mark.exhaustive
def test_it_learns_from_responses_that_are_a_step_old(tmp_path):
    settings = task_settings(tmp_path, "grpo", shuffled=False) | {"trainer.v1.trainer_mode": "separate_async"}
    settings |= {"actor_rollout_ref.hybrid_engine": False, "rollout_correction": "token_is"}
    last = run_on_forked_ranks(tmp_path, settings).metrics[-1]
    assert last["training/staleness"] == 1
    assert last["val-core/tests/acc/mean@1"] > 0.9


@pytest.mark.parametrize(
    "algorithm",
    [pytest.param(name, marks=[] if name == "grpo" else pytest.mark.exhaustive) for name in ALGORITHMS],
)
def test_with_shuffled_images_it_can_only_guess(tmp_path, algorithm):
    assert 0.4 <= final_accuracy(tmp_path, algorithm, shuffled=True) <= 0.6


def test_a_position_offset_is_stopped_before_it_learns_and_leaves_config_and_versions(tmp_path, monkeypatch, capsys):
    """Wrong positions raise no error by themselves, so the first step's check must find them."""
    shift_native_positions(monkeypatch)
    assert launch(tmp_path, task_settings(tmp_path, "grpo", shuffled=False)) == 1
    assert "At step 1 the engine and the trainer disagree" in capsys.readouterr().err
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["actor_rollout_ref"]["rollout"]["n"] == 16
    assert json.loads((tmp_path / "manifest.json").read_text())["versions"]["transformers"] == transformers.__version__


def test_grpo_learns_and_a_comparison_tells_another_seed_from_a_rate_of_zero(tmp_path, capsys):
    settings = task_settings(tmp_path, "grpo", shuffled=False)
    frozen = {f"{ACTOR}.optim.lr": 0}
    for name, changes in {"trained": {}, "reseeded": {"trainer.seed": 2}, "frozen": frozen}.items():
        assert launch(tmp_path / name, settings | changes) == 0
    assert Run(tmp_path / "trained").metrics[-1]["val-core/tests/acc/mean@1"] > 0.9

    def compare(*names):
        capsys.readouterr()
        assert report([*(str(tmp_path / name) for name in names), f"--out={tmp_path}/comparison.html"]) == 0
        return capsys.readouterr().out

    text = compare("trained", "reseeded")
    assert "a band of 2 seeds" in text and "within noise" in text and "is real" not in text
    assert "do differ" not in text  # The rows agree, so the verdict does not rest on the config alone.
    for names in (("trained", "frozen"), ("trained", "reseeded", "frozen")):
        text = compare(*names)
        assert f"Settings that differ:\n  {ACTOR}.optim.lr   A: 0.0001   B: 0.0\n" in text
        assert "Of 200 shared rows" in text and "the gap is real" in text and "within noise" not in text
    assert report([str(tmp_path / "trained")]) == 0
    page = (tmp_path / "trained/report.html").read_text()
    for part in ("Accuracy: tests", "Reward", "Response length", "Entropy", "KL to the old policy", "Engine gap"):
        assert f'aria-label="{part}, by step"' in page
    assert "Step 70</summary>" in page and "data:image/jpeg;base64,/9j/" in page and "Actor update" in page
