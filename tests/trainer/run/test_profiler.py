import gzip
import json

import pytest

from tests.support.runs import RANKS

STEPS = "global_profiler.steps"


def traces(folder):
    """The names of each trace's events, by its path."""
    return {
        str(file.relative_to(folder)): [
            event["name"] for event in json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
        ]
        for file in folder.glob("**/*.json.gz")
    }


def test_only_the_chosen_step_is_traced(train, caplog):
    small = {"data.train_batch_size": 1, "data.max_response_length": 2}
    run = train({**small, STEPS: "[2,9]", "trainer.total_training_steps": 3})
    ((path, names),) = traces(run.folder).items()
    assert path == "profile/2/actor_rank0.json.gz"
    assert names.count("actor.update") == 1 and "rollout.advance" in names
    assert "aten::linear" in names
    assert "global_profiler.steps names [9]" in caplog.text
    train(small, into=run)
    assert list(run.folder.glob("**/*.json.gz")) == [run.folder / "earlier/1" / path]


@pytest.mark.exhaustive
def test_each_rank_of_each_pool_writes_its_own(train):
    pools = {RANKS: 2, "actor_rollout_ref.hybrid_engine": False, "actor_rollout_ref.rollout.n_gpus_per_node": 1}
    found = traces(train({**pools, STEPS: "[1]"}).folder / "profile/1")
    calls = {path: {"actor.update", "rollout.advance"} & {*names} for path, names in found.items()}
    assert calls == {
        "actor_rank0.json.gz": {"actor.update"},
        "actor_rank1.json.gz": {"actor.update"},
        "rollout_rank0.json.gz": {"rollout.advance"},
    }
