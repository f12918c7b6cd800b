"""What every family must do as plain Transformers does.

A run's comparison with the oracle covers the prompt's tokens, the native engine's and the update's log-probs, the
gradients, and the export, which plain Transformers loads.
"""

import shutil

import pytest
from safetensors import safe_open

from tests.support.comparison import assert_run_equals_oracle, assert_same_gradients, assert_same_trained_weights
from tests.support.formulas import Settings
from tests.support.oracle import Oracle
from tests.support.runs import ACTOR, MODEL, RANKS, SEQUENCE, Run
from tests.support.samples import ALL_FAMILIES, records_for, write_adapter, write_records
from workers.models.families import FAMILIES
from workers.models.loading.pretrained import PretrainedCheckpoint

MICRO = f"{ACTOR}.ppo_micro_batch_size_per_gpu"
each_family = pytest.mark.parametrize("family", ALL_FAMILIES)


@pytest.fixture
def job(family, checkpoint, tmp_path):
    rows = write_records(tmp_path / "rows.parquet", records_for(family))
    return {f"{MODEL}.path": checkpoint(family), "data.train_files": rows}


def stored_shapes(folder):
    with safe_open(folder / "model.safetensors", "pt") as file:
        return {name: file.get_slice(name).get_shape() for name in file.offset_keys()}


@pytest.mark.slow
def test_each_model_type_has_a_tiny_model(checkpoint):
    assert {PretrainedCheckpoint(str(checkpoint(name))).family.name for name in ALL_FAMILIES} == FAMILIES.keys()


@pytest.mark.slow
@each_family
def test_training_exporting_and_resuming_on_two_ranks(train, checkpoint, job, family, tmp_path):
    """Step 1 runs on one rank. Step 2 runs there too, and again from the checkpoint on two ranks with Ulysses."""
    job |= {"trainer.total_training_steps": 2, "trainer.save_freq": 1}
    unbroken = train(job)
    assert len({len(line["response_ids"]) for line in unbroken.rollouts()}) > 2
    assert_run_equals_oracle(unbroken, Oracle(checkpoint(family), records_for(family)))
    assert stored_shapes(unbroken.folder / "final") == stored_shapes(checkpoint(family))

    stopped = shutil.copytree(unbroken.folder, tmp_path / "stopped", ignore=shutil.ignore_patterns("final", "*step_2"))
    resumed = train({**job, RANKS: 2, SEQUENCE: 2}, into=Run(stopped))
    assert [line["response_ids"] for line in resumed.rollouts(2)] == [
        line["response_ids"] for line in unbroken.rollouts(2)
    ]
    assert_same_gradients(*resumed.gradients, unbroken.gradients[1])
    assert_same_trained_weights(resumed.weights(), unbroken.weights(), unbroken.gradients)


@pytest.mark.exhaustive
@each_family
@pytest.mark.parametrize(
    "changes",
    [{RANKS: 2, MICRO: 1}, {f"{MODEL}.freeze": "[vision]", MICRO: 2}, {"algorithm.adv_estimator": "gae"}],
    ids=["one_rank_without_images", "cached_features", "critic"],
)
def test_other_jobs(train, checkpoint, job, family, changes):
    run = train({**job, **changes, f"{ACTOR}.use_kl_loss": True})
    settings = Settings(kl_coef=0.001, freeze=("vision",) * (f"{MODEL}.freeze" in changes))
    settings.estimator = changes.get("algorithm.adv_estimator", settings.estimator)
    assert_run_equals_oracle(run, Oracle(checkpoint(family), records_for(family), settings))


@pytest.mark.exhaustive
@each_family
def test_an_adapter(train, checkpoint, job, family, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", checkpoint(family), "all")
    run = train({**job, f"{MODEL}.lora_adapter_path": adapter})
    assert_run_equals_oracle(run, Oracle(checkpoint(family), records_for(family), adapter=adapter))
