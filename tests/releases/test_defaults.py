"""A command of an earlier release, which leaves most keys at their defaults, still owns the folder that it wrote."""

import re
import shutil
from pathlib import Path

from tests.support.runs import ACTOR, MODEL, ROLLOUT, run_inline

RELEASE = Path(__file__).with_name("8f5b900")


def test_no_default_counts_as_a_changed_setting(tmp_path, caplog):
    moved = {"data.train_files": RELEASE / "rows.parquet", "data.val_files": RELEASE / "rows.parquet"}
    moved |= {f"{MODEL}.path": RELEASE / "model", "reward.custom_reward_function.path": RELEASE / "reward.py"}
    typed = {"data.train_batch_size": 2, "data.max_response_length": 6, f"{ROLLOUT}.n": 3, f"{ACTOR}.use_kl_loss": True}
    typed |= {f"{ACTOR}.optim.lr": 1e-3, "critic.optim.lr": 1e-3, "trainer.total_training_steps": 2}
    assert run_inline(shutil.copytree(RELEASE / "full", tmp_path / "run"), moved | typed).status == 0
    changed = re.search(r"these settings changed: (.*)\.", caplog.text)[1].split(", ")
    assert {key for key in changed if not key.startswith("trainer.")} == moved.keys()
