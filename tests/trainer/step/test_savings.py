import pytest

from tests.support.comparison import assert_run_equals_oracle, assert_same_gradients, assert_same_trained_weights
from tests.support.oracle import Oracle
from tests.support.runs import ACTOR, ROLLOUT
from tests.support.samples import RECORDS, write_records

REWARD, CORRECTION = "reward.custom_reward_function.name", "algorithm.rollout_correction"
TRUNCATED = {f"{ROLLOUT}.top_k": 70}  # The engine and the trainer then differ, so no weight is 1.


@pytest.fixture
def half_tied(tmp_path):
    rows = [{**row, "data_source": "tied" if number % 2 else "varied"} for number, row in enumerate(RECORDS)]
    return {"data.train_files": write_records(tmp_path / "rows.parquet", rows), REWARD: "score_unless_tied"}


def compare(train, changes):
    """Each step's metrics with savings on, having checked that they change nothing but the work."""
    on, off = (train({**changes, "trainer.skip_unneeded_work": flag}) for flag in (True, False))
    assert_same_trained_weights(on.weights(), off.weights(), off.gradients)
    for actual, expected in zip(on.gradients, off.gradients, strict=True):
        assert_same_gradients(actual, expected)
    for saved, full in zip(on.metrics, off.metrics, strict=True):
        assert full["perf/saved_tokens"] == 0
        assert saved["perf/computed_tokens"] + saved["perf/saved_tokens"] == full["perf/computed_tokens"]
        for name in ("actor/entropy", "rollout_corr/training_log_ppl", "rollout_corr/kl"):
            assert saved[name] == pytest.approx(full[name], abs=1e-5)
    return on.metrics


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {f"{ACTOR}.ppo_mini_batch_size": 2},
        {f"{ACTOR}.ppo_epochs": 2},
        {"algorithm": "gspo"},
        TRUNCATED,
        {**TRUNCATED, "rollout_correction": "token_is"},
        {**TRUNCATED, "rollout_correction": "seq_is", f"{ACTOR}.ppo_mini_batch_size": 2, f"{ACTOR}.ppo_epochs": 2},
    ],
    ids=str,
)
def test_the_first_update_is_its_own_old_pass(train, changes):
    (record,) = compare(train, changes)
    assert record["perf/saved_tokens/old_pass"] > 0


@pytest.mark.parametrize(
    "changes",
    [
        {"rollout_correction": "token_is", f"{CORRECTION}.rollout_is_batch_normalize": True},
        {f"{CORRECTION}.rollout_rs": "token_k1", f"{CORRECTION}.rollout_rs_threshold": "0.5_2"},
        {"algorithm.use_kl_in_reward": True},
    ],
    ids=str,
)
def test_an_old_pass_that_is_read_before_the_update_runs(train, changes):
    assert train(changes).metrics[0]["perf/saved_tokens"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"trainer.total_training_steps": 2},
        {f"{ACTOR}.ppo_mini_batch_size": 1},
        {"algorithm": "sapo"},
        {"algorithm": "rloo", "rollout_correction": "seq_is"},
    ],
    ids=str,
)
def test_tied_groups_are_skipped_and_still_counted(train, half_tied, changes):
    assert all(record["perf/saved_tokens/zero_advantage"] > 0 for record in compare(train, {**half_tied, **changes}))


@pytest.mark.slow
@pytest.mark.parametrize("term", [{f"{ACTOR}.entropy_coeff": 0.01}, {f"{ACTOR}.use_kl_loss": True}], ids=str)
def test_tied_groups_that_another_term_needs_are_computed(train, half_tied, term):
    assert train({**half_tied, **term}).metrics[0]["perf/saved_tokens/zero_advantage"] == 0


def test_the_optimizer_steps_when_every_group_is_skipped(train, checkpoint, half_tied):
    """Rows 1 and 3 tie: their steps move the weights by momentum alone."""
    run = train({**half_tied, "data.train_batch_size": 1, "data.shuffle": False, "trainer.total_training_steps": 2})
    assert (run.metrics[1]["actor/grad_norm"], run.metrics[1]["actor/pg_loss"]) == (0, 0)
    assert_run_equals_oracle(run, Oracle(checkpoint(), RECORDS))


@pytest.mark.slow
def test_the_reference_waits_for_the_critics_warm_up(train):
    changes = {
        "algorithm": "ppo",
        f"{ACTOR}.use_kl_loss": True,
        "trainer.critic_warmup": 2,
        "trainer.total_training_steps": 2,
    }
    warming, training = compare(train, changes)
    assert warming["perf/saved_tokens/ref"] > 0
    assert ("critic/vf_loss" in warming, "actor/pg_loss" in warming) == (True, False)
    assert ("critic/vf_loss" in training, "actor/kl_loss" in training) == (True, True)


def test_no_reference_is_loaded_unless_a_term_reads_it(train):
    assert '"ref"' not in (train().folder / "manifest.json").read_text()
