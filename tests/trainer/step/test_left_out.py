"""A response whose reward failed, with no fallback score, counts nowhere. The oracle never sees it."""

from collections import Counter
from statistics import fmean

import pytest

from tests.support.comparison import assert_run_equals_oracle, assert_same_weights
from tests.support.formulas import Settings
from tests.support.oracle import Oracle
from tests.support.runs import ACTOR, ROLLOUT, load_weights, read_lines
from tests.support.samples import record, write_records
from tests.support.scores import compute_score

ROWS = [record(f"Question {number}", source="down" if number == 1 else "up") for number in range(6)]
KL_IN_REWARD = {"algorithm.use_kl_in_reward": True, "algorithm.kl_ctrl.kl_coef": 0.1}


@pytest.fixture
def failing(tmp_path):
    def on(rows):
        return {
            "data.train_files": write_records(tmp_path / "rows.parquet", rows),
            "data.train_batch_size": len(rows),
            "data.shuffle": False,
            "reward.custom_reward_function.name": "score_or_fail",
            "reward.fallback_score": None,
        }

    return on


def scored(lines):
    return [line for line in lines if line["score"] is not None]


def test_a_step_equals_the_oracles_on_the_remaining_responses(train, checkpoint, failing):
    """With a mini-batch for each group, the second has nothing left and takes no optimizer step."""
    terms = {f"{ACTOR}.use_kl_loss": True, f"{ACTOR}.kl_loss_coef": 0.5, f"{ACTOR}.entropy_coeff": 0.1}
    run = train({**failing(ROWS), **terms, f"{ACTOR}.ppo_mini_batch_size": 1})
    settings = Settings(mini_batch_prompts=1, kl_coef=0.5, entropy_coeff=0.1)
    assert_run_equals_oracle(run, Oracle(checkpoint(), ROWS, settings))
    (metrics,), lines = run.metrics, scored(run.rollouts())
    sizes = Counter(line["group"] for line in lines)
    assert {1, 2} <= set(sizes.values()) and len(sizes) == len(run.gradients) == 5
    assert metrics["rewards/left_out"] == 18 - len(lines)
    assert metrics["rewards/tied_group_ratio"] == list(sizes.values()).count(1) / 5
    for name in ("critic/score/mean", "critic/rewards/mean", "rewards/score_or_fail/mean", "rewards/acc/mean"):
        assert metrics[name] == pytest.approx(fmean(line["score"] for line in lines))
    assert "left out" in (run.folder / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("aggregation", "changes", "settings"),
    [
        ("token-sum", {"algorithm": "reinforce_pp"}, {"estimator": "reinforce_plus_plus"}),
        ("seq-mean-token-sum", {"algorithm": "rloo"}, {"estimator": "rloo"}),
        (
            "seq-mean-token-mean",
            {"algorithm": "ppo", "trainer.total_training_steps": 2, **KL_IN_REWARD},
            {"estimator": "gae", "reward_kl_coef": 0.1},
        ),
        (
            "seq-mean-token-sum-norm",
            {"algorithm.adv_estimator": "reinforce_plus_plus_baseline", "rollout_correction": "bypass"},
            {"estimator": "reinforce_plus_plus_baseline", "bypass": True},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_aggregation_counts_only_the_remaining_responses(
    train, checkpoint, failing, aggregation, changes, settings
):
    run = train({**failing(ROWS), **changes, f"{ACTOR}.loss_agg_mode": aggregation, f"{ACTOR}.ppo_mini_batch_size": 3})
    oracle = Oracle(checkpoint(), ROWS, Settings(aggregation=aggregation, mini_batch_prompts=3, **settings))
    assert_run_equals_oracle(run, oracle)
    assert run.metrics[-1]["rewards/left_out"] > 3
    if "reward_kl_coef" in settings:  # This mean steers the adaptive coefficient.
        kls = [fmean(sample["old"]) - fmean(sample["ref"]) for sample in oracle.samples]
        assert run.metrics[-1]["actor/reward_kl_penalty"] == pytest.approx(fmean(kls), abs=1e-5)


@pytest.mark.slow
def test_remax_leaves_out_a_group_whose_greedy_response_is_left_out(train, checkpoint, failing, tmp_path):
    rows = [record(f"Question {number}") for number in range(4)]
    oracle = Oracle(checkpoint(), rows, Settings(estimator="remax"), reward=compute_score)
    greedy = oracle.processor.decode(oracle.greedy(2, 8), skip_special_tokens=True)
    rows[2]["reward_model"]["ground_truth"] = greedy
    (tmp_path / "mine.py").write_text(
        "from tests.support import scores\n"
        "def score_or_fail(solution_str, ground_truth, **_):\n"
        "    return 1 / 0 if solution_str == ground_truth else scores.compute_score(solution_str)\n"
    )
    run = train({**failing(rows), "algorithm": "remax", "reward.custom_reward_function.path": tmp_path / "mine.py"})
    assert [line["row"] for line in run.rollouts() if line["score"] is None] == [2, 2, 2]
    assert run.metrics[0]["rewards/left_out"] == 3
    assert_run_equals_oracle(run, oracle)


def test_a_step_with_no_response_left_changes_no_weight(train, checkpoint, failing):
    run = train({**failing(ROWS[1:2]), "algorithm": "ppo", **KL_IN_REWARD})
    (metrics,) = run.metrics
    assert (metrics["rewards/left_out"], metrics["actor/grad_norm"]) == (3, 0)
    assert None not in metrics.values() and "critic/score/mean" not in metrics
    assert run.gradients == run.critic_gradients == []
    assert_same_weights(run.weights(), load_weights(checkpoint()), bound=0)


def test_validation_counts_what_it_leaves_out_and_says_so(train, failing, tmp_path, caplog, capsys):
    settings = failing(ROWS)
    settings |= {"data.val_files": settings["data.train_files"], "trainer.validation_data_dir": tmp_path / "val"}
    settings |= {f"{ROLLOUT}.val_kwargs.n": 3, f"{ROLLOUT}.val_kwargs.do_sample": True, "data.val_batch_size": 6}
    run = train({**settings, "trainer.val_only": True})
    (metrics,), lines = run.metrics, read_lines(tmp_path / "val" / "0.jsonl")
    by_row = [[line["score"] for line in scored(lines) if line["row"] == row] for row in (0, 2, 3, 4, 5)]
    left_out = 15 - sum(map(len, by_row))
    assert metrics["val-aux/up/left_out"] == left_out > 0
    assert metrics["val-core/up/acc/mean@3"] == pytest.approx(fmean(map(fmean, filter(None, by_row))))
    assert metrics["val-aux/up/acc/mean@3/left_out_as_zero"] == pytest.approx(sum(map(sum, by_row)) / 15)
    assert metrics["val-aux/down/left_out"] == 3 and not [name for name in metrics if "core/down" in name]
    assert read_lines(run.folder / "val_results" / "0.jsonl")[1]["values"] == {"reward": [None] * 3}
    assert f"leaves out {left_out + 3} of 18 responses" in caplog.text
    assert f"val left out {left_out + 3}" in capsys.readouterr().out
    assert f"Validation of up at step 0 left out {left_out} response" in (run.folder / "report.html").read_text()
