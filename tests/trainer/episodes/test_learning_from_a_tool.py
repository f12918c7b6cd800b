"""A model learns a task whose answer is only in the picture that its environment returns."""

import itertools

import pytest

from tests.support.episodes import TURNS, with_environment
from tests.support.runs import ACTOR, MODEL, ROLLOUT, Run, as_arguments
from tests.support.samples import record, write_records
from trainer.main_ppo import main

pytestmark = pytest.mark.slow


def final_accuracy(folder, shown, seed=1):
    """All rows have the same prompt, and the colour that is asked for tells nothing about the other."""
    rows = [record("?", answer=" ".join(colours)) for colours in itertools.product(("red", "blue"), repeat=2)]
    file = write_records(folder / "rows.parquet", rows)
    settings = {
        **with_environment("Colours", max_tokens_per_turn=1),
        f"+{TURNS}.environment_kwargs.shown": shown,
        "device": "cpu",
        "model": "tiny_qwen3vl",
        "data.train_files": file,
        "data.val_files": file,
        "data.train_batch_size": 4,
        f"{MODEL}.freeze": "[vision,aligner]",
        f"{ACTOR}.optim.lr": 3e-4,
        f"{ACTOR}.entropy_coeff": 0.1,  # Without it, some seeds settle on one answer before they see the colours.
        f"{ROLLOUT}.n": 8,
        "reward.functions": "environment",
        "reward.timeout_s": None,
        "trainer.executor": "inline",
        "trainer.default_local_dir": folder / "run",
        "trainer.seed": seed,
        "trainer.total_training_steps": 25,
        "trainer.test_freq": 25,
        "trainer.val_before_train": False,
    }
    assert main(as_arguments(settings)) == 0
    return Run(folder / "run").metrics[-1]["val-core/tests/reward/mean@1"]


def test_it_learns_from_the_picture(tmp_path):
    assert final_accuracy(tmp_path, shown=0) == 1


def test_with_an_unrelated_picture_it_can_only_guess(tmp_path):
    assert final_accuracy(tmp_path, shown=1) == 0.5
