"""Each algorithm and correction, from the command line to the weights."""

import pytest

from tests.support.comparison import BOUND, assert_run_equals_oracle
from tests.support.formulas import Settings
from tests.support.oracle import Oracle
from tests.support.runs import ACTOR, MODEL, ROLLOUT
from tests.support.samples import EACH_FAMILY, RECORDS
from tests.support.scores import compute_score

CORRECTION = "algorithm.rollout_correction"
# After the first of these four updates, the ratio is no longer 1.
FOUR_UPDATES = {f"{ACTOR}.ppo_mini_batch_size": 2, f"{ACTOR}.ppo_epochs": 2, f"{ACTOR}.ppo_micro_batch_size_per_gpu": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("choice", "changes", "settings"),
    [
        ("dapo", {}, {"clip_high": 0.28}),
        ("dr_grpo", {}, {"divide_by_deviation": False, "aggregation": "seq-mean-token-sum-norm"}),
        ("gspo", {}, {"loss": "gspo", "clip_low": 3e-4, "clip_high": 4e-4, "aggregation": "seq-mean-token-mean"}),
        ("cispo", {}, {"loss": "cispo", "clip_low": 10}),
        ("sapo", {f"{ACTOR}.tau_pos": 2, f"{ACTOR}.tau_neg": 3}, {"loss": "sapo", "tau": (2, 3)}),
        ("rloo", {}, {"estimator": "rloo"}),
        ("reinforce_pp", {"algorithm.gamma": 0.9}, {"estimator": "reinforce_plus_plus", "gamma": 0.9}),
        ("remax", {}, {"estimator": "remax"}),
    ],
)
def test_each_algorithm(train, checkpoint, choice, changes, settings):
    run = train({"algorithm": choice, **FOUR_UPDATES, **changes})
    settings = Settings(mini_batch_prompts=2, epochs=2, **settings)
    assert_run_equals_oracle(run, Oracle(checkpoint(), RECORDS, settings, reward=compute_score))


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_ppo_with_kl_in_reward(train, checkpoint, family):
    """The critic starts at zero and the actor at the reference, so it takes two steps to see either."""
    changes = {
        "algorithm.gamma": 0.9,
        "algorithm.lam": 0.8,
        "critic.cliprange_value": 0.05,
        f"{ACTOR}.ppo_mini_batch_size": 2,
    }
    changes |= {"algorithm.use_kl_in_reward": True, "algorithm.kl_ctrl.kl_coef": 0.1, "trainer.total_training_steps": 2}
    run = train({"algorithm": "ppo", f"{MODEL}.path": checkpoint(family), **changes})
    settings = Settings(estimator="gae", gamma=0.9, lam=0.8, value_clip=0.05, mini_batch_prompts=2, reward_kl_coef=0.1)
    oracle = Oracle(checkpoint(family), RECORDS, settings)
    assert_run_equals_oracle(run, oracle)
    last = run.metrics[1]
    assert last["critic/vf_loss"] == pytest.approx(
        sum(update.loss for update in oracle.critic_updates[2:]) / 2, abs=BOUND
    )
    assert max(record["critic/vf_clipfrac"] for record in run.metrics) > 0
    assert last["critic/rewards/mean"] == pytest.approx(
        sum(sum(sample["rewards"]) for sample in oracle.samples) / 12, abs=BOUND
    )
    assert last["critic/rewards/mean"] < last["critic/score/mean"]


def corrected(**changes):
    base = {"weight_level": "sequence", "normalise": True, "rejection": [("token_k1", 0.6, 1.6)]}
    return Settings(**{**base, **changes})


@pytest.mark.slow
def test_correction_of_a_real_gap(train, checkpoint):
    # Top-k makes the engine surer than the trainer by the mass that it cut, which varies about the bound.
    gap = {f"{ROLLOUT}.top_k": 70}
    run = train({"rollout_correction": "seq_is_token_rs", **gap})
    (record,) = run.metrics
    assert 0.1 < record["rollout_corr/rollout_rs_masked_fraction"] < 0.9
    assert_run_equals_oracle(run, Oracle(checkpoint(), RECORDS, corrected()), plain_sampling=False)

    uncorrected = train(gap)
    assert uncorrected.rollouts() == run.rollouts()
    assert uncorrected.metrics[0]["rollout_corr/k3_kl"] == pytest.approx(record["rollout_corr/k3_kl"], abs=1e-6)
    other = uncorrected.weights()
    assert max((weight - other[name]).abs().max() for name, weight in run.weights().items()) > 10 * BOUND


@pytest.mark.slow
def test_correction_that_reaches_the_weight_cap(train, checkpoint):
    """Truncation only lowers weights. A penalty also raises them, on a repeated token that is drawn anyway."""
    changes = {f"{ROLLOUT}.repetition_penalty": 3.0, f"{ROLLOUT}.n": 8, f"{ROLLOUT}.ignore_eos": True}
    run = train({"rollout_correction": "seq_is_token_rs", **changes})
    (record,) = run.metrics
    assert record["rollout_corr/rollout_is_max"] > 2 == pytest.approx(record["rollout_corr/rollout_is_seq_max"])
    assert_run_equals_oracle(run, Oracle(checkpoint(), RECORDS, corrected()), plain_sampling=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        ({"algorithm": "ppo", "rollout_correction": "seq_is_token_rs"}, corrected(estimator="gae")),
        ({"rollout_correction": "bypass"}, Settings(bypass=True)),
        (
            {
                "rollout_correction": "seq_is_token_rs",
                f"{ACTOR}.policy_loss.loss_mode": "bypass_mode",
                f"{CORRECTION}.bypass_mode": True,
                f"{CORRECTION}.loss_type": "reinforce",
            },
            corrected(bypass=True, loss="reinforce"),
        ),
    ],
    ids=["ppo", "bypass", "bypass with reinforce"],
)
def test_correction_over_several_updates(train, checkpoint, changes, settings):
    run = train({f"{ROLLOUT}.top_k": 70, **FOUR_UPDATES, **changes})
    settings.mini_batch_prompts = settings.epochs = 2
    assert_run_equals_oracle(run, Oracle(checkpoint(), RECORDS, settings), plain_sampling=False)
    assert run.metrics[0]["rollout_corr/kl"] > 0.1


def test_a_step_with_every_token_rejected(train):
    (record,) = train({"rollout_correction": "geo_rs", f"{ROLLOUT}.top_k": 3, "algorithm": "ppo"}).metrics
    assert record["rollout_corr/rollout_rs_masked_fraction"] == 1
    assert record["actor/grad_norm"] == record["critic/grad_norm"] == record["actor/skipped_updates"] == 0


def test_without_the_engines_log_probs_there_are_no_diagnostics(train):
    run = train({f"{ROLLOUT}.calculate_log_probs": False})
    assert not [name for name in run.metrics[0] if "rollout_" in name]
    assert run.rollouts()[0]["rollout_log_probs"] is None
