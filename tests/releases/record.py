"""Records what a release writes and offers, for the tests beside this file.

Run it from the root of that release's checkout: `PYTHONPATH=. python PATH/TO/record.py OUT`.
"""

import json
import os
import shutil
import sys
from pathlib import Path

from conf.schema import ALIASES, Config
from conf.setting import walk
from tests.support import scores
from tests.support.ranks import run_on_forked_ranks
from tests.support.runs import ACTOR, MODEL, ROLLOUT, run_inline
from tests.support.samples import RECORDS, write_records
from workers.models.tiny import Shape, write_random_checkpoint

# The runs' files name this folder, so the tests also show that a run may move.
WORK = Path("/tmp/lookonce-release")
SMALL = Shape(16, 2, heads=1, kv_heads=1, vision_width=8, vision_blocks=1, vision_head_dim=8, deepstack_blocks=(0,))
RUNS = {
    "full": {f"{ACTOR}.use_kl_loss": True, "data.val_files": WORK / "rows.parquet", "trainer.test_freq": 1},
    "lora": {f"{MODEL}.lora_rank": 2},
    "ppo": {"algorithm": "ppo", f"{MODEL}.freeze": "[vision]"},
    "async": {
        "trainer.v1.trainer_mode": "separate_async",
        "actor_rollout_ref.hybrid_engine": False,
        "rollout_correction": "token_is",
        f"{MODEL}.freeze": "[vision]",
    },
}


def record_runs():
    """Each has two steps, and keeps the first one's checkpoint only, so that a test must redo the second."""
    write_random_checkpoint(WORK / "model", "tiny_qwen3vl", SMALL)
    common = {
        "data.train_files": write_records(WORK / "rows.parquet", RECORDS),
        "data.train_batch_size": 2,
        "data.max_response_length": 6,
        f"{MODEL}.path": WORK / "model",
        f"{ROLLOUT}.n": 3,
        f"{ACTOR}.optim.lr": 1e-3,
        "critic.optim.lr": 1e-3,
        "reward.custom_reward_function.path": shutil.copy(scores.__file__, WORK / "reward.py"),
        "trainer.total_training_steps": 2,
        "trainer.save_freq": 1,
    }
    for name, changes in RUNS.items():
        run = (run_on_forked_ranks if name == "async" else run_inline)(WORK / name, common | changes)
        assert run.status == 0
        shutil.rmtree(run.folder / "global_step_2")


def record_config():
    groups = {}
    for file in sorted(Path("conf").glob("*/*.yaml")):
        groups.setdefault(file.parent.name, []).append(file.stem)
    groups["recipe"] = sorted(file.stem for file in Path("recipe").glob("*.yaml"))
    keys = {key: list(member.metadata["rule"].choices or ()) for key, _, member in walk(Config())}
    offered = {"groups": groups, "keys": keys, "aliases": ALIASES}
    (WORK / "config.json").write_text(json.dumps(offered, indent=1) + "\n")


if __name__ == "__main__":
    os.environ["PYTHONDONTWRITEBYTECODE"], sys.dont_write_bytecode = "1", True
    WORK.mkdir()
    record_runs()
    record_config()
    shutil.move(WORK, sys.argv[1])
