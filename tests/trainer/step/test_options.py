"""The further estimators, losses and options, several at a time, from the command line to the weights."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support import scores
from tests.support.comparison import assert_run_equals_oracle, assert_same_run
from tests.support.episodes import EpisodeOracle, assert_episodes_equal_oracle, with_environment
from tests.support.formulas import Settings
from tests.support.megatron_runs import layout, needs_megatron, with_gradients
from tests.support.oracle import Oracle
from tests.support.runs import ACTOR, MODEL, RANKS, ROLLOUT, stopped_after
from tests.support.samples import RECORDS, write_adapter, write_records
from trainer.roles.model_group import ModelWorkerGroup

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
ESTIMATOR, LOSS, CORRECTION = "algorithm.adv_estimator", f"{ACTOR}.policy_loss", "algorithm.rollout_correction"
STEPS = "trainer.total_training_steps"
# After the first of these four updates, the ratio is no longer 1. A micro-batch has only a part of a group.
FOUR_UPDATES = {f"{ACTOR}.ppo_mini_batch_size": 2, f"{ACTOR}.ppo_epochs": 2, f"{ACTOR}.ppo_micro_batch_size_per_gpu": 2}
FOUR = {"mini_batch_prompts": 2, "epochs": 2}
GAP = {f"{ROLLOUT}.top_k": 70}  # The engine and the trainer then differ.
RANKED = {f"{LOSS}.loss_mode": "kl_cov", f"{LOSS}.kl_cov_ratio": 0.3, f"{ACTOR}.top_entropy_quantile": 0.6}
RANKED_SETTINGS = {"loss": "kl_cov", "covariance_share": 0.3, "entropy_share": 0.6}
TWO_REWARDS = {
    "reward.custom_reward_function.path": None,
    "reward.functions": f"[{scores.__file__}:compute_score,{scores.__file__}:half_right]",
    "reward.weights": "[1,0.2]",
}


@pytest.fixture
def half_tied(tmp_path):
    rows = [{**row, "data_source": "tied" if number % 2 else "varied"} for number, row in enumerate(RECORDS)]
    rows_file = write_records(tmp_path / "rows.parquet", rows)
    return {"data.train_files": rows_file, "reward.custom_reward_function.name": "score_unless_tied"}


@pytest.fixture
def rounded_old_pass(monkeypatch):
    """Makes the old pass round otherwise than the update, as on a GPU: its log-probs are slightly higher."""
    infer = ModelWorkerGroup.infer

    def rounded(*arguments):
        result = infer(*arguments)
        return replace(result, outputs=[output * np.float32(1 - 3e-7) for output in result.outputs])

    monkeypatch.setattr(ModelWorkerGroup, "infer", rounded)


def case(name, changes, mark=exhaustive, **settings):
    return pytest.param(changes, settings, id=name, marks=mark)


@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        case(
            "gdpo, geo_mean, geometric weights, weighted KL",
            {ESTIMATOR: "gdpo", **TWO_REWARDS, f"{LOSS}.loss_mode": "geo_mean", **GAP}
            | {f"{CORRECTION}.rollout_is": "geometric", f"{ACTOR}.use_unbiased_kl": True}
            | {f"{ACTOR}.use_kl_loss": True, f"{ACTOR}.kl_loss_coef": 0.5},
            slow,
            estimator="gdpo",
            reward_weights={"compute_score": 1, "half_right": 0.2},
            loss="geo_mean",
            weight_level="geometric",
            kl_coef=0.5,
            weighted_kl=True,
        ),
        case(
            "gdpo by keys, over responses",
            {ESTIMATOR: "gdpo", **TWO_REWARDS, "algorithm.gdpo_reward_keys": "[acc,compute_score]"}
            | {"algorithm.whiten_over": "responses"},
            estimator="gdpo",
            reward_weights={"acc": 1, "compute_score": 1},
            whiten_over="responses",
        ),
        case(
            "gdpo with the overlong penalty",
            {ESTIMATOR: "gdpo", "data.max_response_length": 40}
            | {f"reward.reward_kwargs.overlong_buffer_cfg.{key}": True for key in ("enable", "log")}
            | {"reward.reward_kwargs.overlong_buffer_cfg.len": 40},
            estimator="gdpo",
            reward_weights={"compute_score": 1, "overlong_reward": 1},
        ),
        case(
            "opo, dppo_kl, whitening",
            {ESTIMATOR: "opo", f"{LOSS}.loss_mode": "dppo_kl", "algorithm.normalize_advantages": True}
            | {f"{ACTOR}.clip_ratio_low": 1e-4, f"{ACTOR}.clip_ratio_high": 2e-4},
            estimator="opo",
            loss="dppo_kl",
            whiten=True,
            clip_low=1e-4,
            clip_high=2e-4,
        ),
        case("gpg", {ESTIMATOR: "gpg", f"{LOSS}.loss_mode": "gpg"}, estimator="gpg", loss="gpg"),
        case(
            "grpo_passk, dppo_tv",
            {ESTIMATOR: "grpo_passk", f"{LOSS}.loss_mode": "dppo_tv", f"{ACTOR}.clip_ratio_high": 1e-3},
            estimator="grpo_passk",
            loss="dppo_tv",
            clip_high=1e-3,
        ),
        case(
            "clip_cov, batch scale",
            {f"{LOSS}.loss_mode": "clip_cov", f"{LOSS}.clip_cov_ratio": 1, f"{LOSS}.clip_cov_lb": 0.2}
            | {"algorithm.scale_rewards": "batch"},
            loss="clip_cov",
            covariance_share=1,
            covariance_bounds=(0.2, 5),
            scale="batch",
        ),
        case(
            "ranking in bypass mode", {**RANKED, **GAP, "rollout_correction": "bypass"}, bypass=True, **RANKED_SETTINGS
        ),
        case(
            "off-policy mask from the engine",
            {f"{ACTOR}.off_policy_sequence_mask_delta": 0.5, f"{ACTOR}.off_policy_sequence_mask_source": "rollout"}
            | GAP,
            off_policy_delta=0.5,
            off_policy_source="rollout_log_probs",
        ),
    ],
)
def test_options_equal_the_oracle(train, checkpoint, changes, settings):
    run = train({**FOUR_UPDATES, **changes})
    assert_run_equals_oracle(run, Oracle(checkpoint(), RECORDS, Settings(**FOUR, **settings)), GAP.keys() - changes)
    if "off_policy_delta" in settings:
        assert run.metrics[0]["actor/off_policy_masked"] > 0


def test_ranked_tokens_do_not_depend_on_which_groups_are_skipped(train, checkpoint, half_tied):
    """The oracle skips nothing. A tied group counts in the ranking, and `kl_cov` may penalize its tokens."""
    few = {f"{LOSS}.kl_cov_ratio": 0.05, f"{ACTOR}.off_policy_sequence_mask_delta": 0.01, f"{ACTOR}.ppo_epochs": 2}
    run = train({**half_tied, **RANKED, **few, f"{ACTOR}.ppo_micro_batch_size_per_gpu": 2})
    settings = Settings(**{**RANKED_SETTINGS, "covariance_share": 0.05}, off_policy_delta=0.01, epochs=2)
    assert_run_equals_oracle(run, Oracle(checkpoint(), RECORDS, settings))
    assert min(run.metrics[0][name] for name in ("perf/saved_tokens/zero_advantage", "actor/off_policy_masked")) > 0


@slow
def test_a_tied_group_with_penalized_tokens_is_computed(train, checkpoint, half_tied, rounded_old_pass):
    run = train({**half_tied, f"{LOSS}.loss_mode": "kl_cov", f"{LOSS}.kl_cov_ratio": 0.6, f"{ACTOR}.ppo_epochs": 2})
    assert_run_equals_oracle(
        run, Oracle(checkpoint(), RECORDS, Settings(loss="kl_cov", covariance_share=0.6, epochs=2))
    )


@slow
def test_rounding_does_not_make_a_response_off_policy(train, rounded_old_pass):
    run = train({f"{ACTOR}.off_policy_sequence_mask_delta": 1e-7, "trainer.skip_unneeded_work": False})
    assert run.metrics[0]["critic/advantages/min"] < 0
    assert run.metrics[0]["actor/off_policy_masked"] == 0


@exhaustive
@pytest.mark.parametrize(
    "ranks",
    [{RANKS: 2}, pytest.param({**layout(2, tp=2), "trainer.save_freq": 1}, marks=needs_megatron)],
    ids=["fsdp2", "megatron"],
)
def test_ranked_tokens_do_not_depend_on_the_ranks(train, checkpoint, tmp_path, ranks):
    adapter = write_adapter(tmp_path / "adapter", checkpoint(), "all")
    run = train({**RANKED, **ranks, f"{MODEL}.lora_adapter_path": adapter})
    oracle = Oracle(checkpoint(), RECORDS, Settings(**RANKED_SETTINGS), adapter=adapter)
    assert_run_equals_oracle(with_gradients(run) if "strategy" in ranks else run, oracle)


@exhaustive
def test_ranked_tokens_in_episodes_leave_out_the_observations(train, checkpoint):
    run = train({**with_environment("Scripted"), **RANKED, f"{ACTOR}.ppo_epochs": 2, ESTIMATOR: "opo"})
    settings = Settings(**RANKED_SETTINGS, epochs=2, estimator="opo")
    assert_episodes_equal_oracle(run, EpisodeOracle(checkpoint(), RECORDS, settings))


@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        case("grpo", {}, slow),
        case("by response", {f"{ACTOR}.loss_agg_mode": "seq-mean-token-mean"}, aggregation="seq-mean-token-mean"),
        case("ppo", {"algorithm": "ppo", f"{ACTOR}.entropy_coeff": 0.1}, estimator="gae", entropy_coeff=0.1),
    ],
)
def test_truncated_responses_are_masked(train, checkpoint, changes, settings):
    run = train({"algorithm.mask_truncated_completions": True, **changes})
    assert 0 < run.metrics[0]["response_length/clip_ratio"] < 1
    assert_run_equals_oracle(run, Oracle(checkpoint(), RECORDS, Settings(mask_truncated=True, **settings)))


@pytest.fixture
def updated_rows(monkeypatch):
    """The rows of each update, by whether it is the critic's."""
    rows, update = {False: [], True: []}, ModelWorkerGroup.update

    def watched(workers, groups, *arguments):
        rows[workers.spec.is_critic].append([group.prompt.row for group in groups])
        return update(workers, groups, *arguments)

    monkeypatch.setattr(ModelWorkerGroup, "update", watched)
    return rows


@slow
def test_shuffling_deals_whole_groups_anew_for_each_epoch(train, checkpoint, updated_rows):
    run = train({**FOUR_UPDATES, f"{ACTOR}.shuffle": True, "rollout_correction": "token_is", **GAP})
    updates = updated_rows[False]
    first, second = updates[0] + updates[1], updates[2] + updates[3]
    assert sorted(first) == sorted(second) == [0, 1, 2, 3]
    assert [line["row"] for line in run.rollouts()[::3]] != first != second
    assert run.metrics[0]["perf/saved_tokens/old_pass"] > 0
    oracle = Oracle(checkpoint(), RECORDS, Settings(weight_level="token"))
    oracle.mini_batches = lambda samples: [
        [own for row in rows for own in samples if own["row"] == row] for rows in updates
    ]
    assert_run_equals_oracle(run, oracle, plain_sampling=False)


@exhaustive
def test_under_shuffling_bypass_mode_does_not_take_an_updates_drift_for_the_engines_fault(train):
    train({f"{ACTOR}.shuffle": True, f"{ACTOR}.ppo_mini_batch_size": 1, "rollout_correction": "bypass"}, status=0)


@exhaustive
def test_the_critic_shuffles_as_the_actor_does_unless_it_is_told_otherwise(train, updated_rows):
    settings = {**FOUR_UPDATES, "algorithm": "ppo", f"{ACTOR}.shuffle": True}
    for changes in ({}, {"critic.data_loader_seed": 5}, {"critic.shuffle": False}, {f"{ACTOR}.data_loader_seed": 5}):
        run = train(settings | changes)
    actor, critic = ([own[start : start + 4] for start in range(0, 16, 4)] for own in updated_rows.values())
    rows = [line["row"] for line in run.rollouts()[::3]]
    assert critic == [actor[0], actor[3], [rows[:2], rows[2:]] * 2, actor[3]]
    assert actor[0] == actor[1] == actor[2] != actor[3]


@exhaustive
def test_random_choices_are_the_same_after_resuming(train, tmp_path):
    settings = {**FOUR_UPDATES, f"{ACTOR}.shuffle": True, STEPS: 2, "trainer.save_freq": 1}
    settings |= {f"{LOSS}.loss_mode": "clip_cov", f"{LOSS}.clip_cov_lb": 0, f"{LOSS}.clip_cov_ratio": 0.1}
    unbroken = train(settings)
    assert 0 < unbroken.metrics[1]["actor/pg_clipfrac"] <= 0.1
    assert_same_run(train(settings, into=stopped_after(1, unbroken, tmp_path / "stopped")), unbroken)


OWN_LOSS = """
def with_all_terms(inputs, config, entropy_coeff, kl_coef=0):
    divergence = (inputs.log_probs - inputs.ref_log_probs).square() / 2
    losses = -inputs.advantages * inputs.log_probs - entropy_coeff * inputs.entropy + kl_coef * divergence
    return losses, {"step": inputs.mask * inputs.step}
"""


@slow
def test_a_users_loss_gets_entropy_the_reference_the_step_and_its_own_settings(train, refused, checkpoint, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_LOSS)
    own = {f"{LOSS}.loss_mode": tmp_path / "mine.py:with_all_terms", f"{LOSS}.loss_kwargs.entropy_coeff": 0.1}
    reference = {"algorithm.use_kl_in_reward": True, "algorithm.kl_ctrl.kl_coef": 0}
    run = train({**own, f"{LOSS}.loss_kwargs.kl_coef": 0.5, **reference, STEPS: 2})
    assert [record["actor/step"] for record in run.metrics] == pytest.approx([1, 2])
    settings = Settings(loss="reinforce", entropy_coeff=0.1, kl_coef=0.5, kl_type="k2")
    assert_run_equals_oracle(run, Oracle(checkpoint(), RECORDS, settings))
    assert "unexpected keyword argument 'kl_cof'" in refused({**own, f"{LOSS}.loss_kwargs.kl_cof": 0.5})


@slow
def test_gdpo_ends_the_run_on_a_key_that_no_reward_gives(train, capsys):
    train({ESTIMATOR: "gdpo", "algorithm.gdpo_reward_keys": "[compute_scor]"}, status=1)
    assert "Did you mean compute_score?" in capsys.readouterr().err
