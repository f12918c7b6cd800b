"""The parts of a step that are control flow: the filter, the critic's keys, users' code and bad updates."""

import pytest
import torch

from tests.support.comparison import assert_run_equals_oracle, assert_same_weights
from tests.support.formulas import Settings
from tests.support.oracle import Oracle
from tests.support.runs import ACTOR, MODEL, code_blocks
from tests.support.samples import RECORDS, record, write_records
from tests.support.scores import compute_score

FILTER, OVERLONG = "algorithm.filter_groups", "+reward.reward_kwargs.overlong_buffer_cfg"


@pytest.fixture
def dapo(tmp_path):
    def with_rows(*sources):
        rows = [record(f"Question {number}", source=source) for number, source in enumerate(sources)]
        return {
            "algorithm": "dapo",
            "data.train_files": write_records(tmp_path / f"{len(sources)}.parquet", rows),
            "data.train_batch_size": 2,
            "data.shuffle": False,
            "reward.custom_reward_function.name": "score_unless_tied",
        }

    return with_rows


def rows_of(run, step=1):
    return [line["row"] for line in run.rollouts(step)[::3]]


@pytest.mark.slow
def test_the_filter_draws_until_the_batch_is_full(train, dapo):
    settings = dapo("tied", "varied", "tied", "tied", "varied", "varied", "varied", "varied")
    run = train({**settings, "trainer.total_training_steps": 2})
    assert (rows_of(run), rows_of(run, 2)) == ([1, 4], [6, 7])
    assert [(record["train/num_gen_batches"], record["train/discarded_groups"]) for record in run.metrics] == [
        (3, 3),
        (1, 0),
    ]
    assert rows_of(train({**settings, f"{FILTER}.metric": "checksum"})) == [0, 1]


def test_a_row_that_comes_again_in_a_step_is_a_new_group(train, dapo):
    lines = train(dapo("varied", "tied")).rollouts()
    assert [(line["row"], line["group"]) for line in lines[::3]] == [(0, 0), (0, 1)]
    assert lines[0]["response_ids"] != lines[3]["response_ids"]


def test_at_its_limit_the_filter_trains_on_what_it_has(train, dapo, caplog):
    run = train({**dapo("varied", "tied", "tied", "tied"), f"{FILTER}.max_num_gen_batches": 2})
    assert rows_of(run) == [0]
    assert run.metrics[0]["actor/grad_norm"] > 0
    assert "trains on 1 of 2 groups" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "rounds"), [(3, 3), (0, 10)])
def test_a_run_in_which_everything_ties_fails(train, dapo, capsys, limit, rounds):
    train({**dapo("tied", "tied"), f"{FILTER}.max_num_gen_batches": limit}, status=1)
    assert f"In {rounds} rounds every group tied" in capsys.readouterr().err


def test_a_later_step_in_which_everything_ties_makes_no_update(train, dapo):
    settings = {**dapo("varied", "varied", "tied", "tied"), f"{FILTER}.max_num_gen_batches": 1}
    run = train({**settings, "trainer.total_training_steps": 2})
    assert (run.metrics[1]["train/kept_groups"], len(run.gradients)) == (0, 1)
    assert run.metrics[1]["train/unfiltered_score/mean"] == pytest.approx(0.9)


def test_a_filter_metric_that_the_reward_lacks(train, dapo, capsys):
    train({**dapo("tied", "tied"), f"{FILTER}.metric": "acc"}, status=1)
    assert "one of reward, score, checksum" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "free"), [(None, 4), (6, 2)])
def test_the_overlong_penalty(train, limit, free):
    changes = {
        f"{OVERLONG}.enable": True,
        f"{OVERLONG}.len": 4,
        f"{OVERLONG}.penalty_factor": 2,
        f"{OVERLONG}.log": True,
    }
    run = train({**changes, "reward.reward_manager.name": "dapo", "+reward.reward_kwargs.max_resp_len": limit})
    penalties = [line["score"] - compute_score(line["output"]) for line in run.rollouts()]
    assert penalties == pytest.approx([-0.5 * max(len(line["response_ids"]) - free, 0) for line in run.rollouts()])
    assert run.metrics[0]["rewards/overlong_reward/mean"] == pytest.approx(sum(penalties) / 12)
    assert 0 < run.metrics[0]["rewards/overlong/mean"] < 1


@pytest.mark.slow
def test_groups_that_differ_only_in_the_overlong_penalty_tie_in_score(train, dapo):
    penalty = {f"{OVERLONG}.enable": True, f"{OVERLONG}.len": 48, "data.max_response_length": 48}
    settings = {**dapo("tied", "tied", "tied", "varied"), **penalty, "data.train_batch_size": 4}
    run = train({**settings, f"{FILTER}.metric": "score", f"{FILTER}.max_num_gen_batches": 1})
    assert rows_of(run) == [3]
    assert run.metrics[0]["rewards/tied_group_ratio"] < 0.75  # So the penalty did tell some of the others apart.


def test_the_adaptive_coefficient_carries_over_steps(train):
    control = {
        "algorithm.kl_ctrl.type": "adaptive",
        "algorithm.kl_ctrl.horizon": 24,
        "algorithm.kl_ctrl.target_kl": 1e-3,
    }
    run = train(
        {
            "algorithm.use_kl_in_reward": True,
            "algorithm.kl_penalty": "abs",
            **control,
            "trainer.total_training_steps": 3,
        }
    )
    assert [record["actor/reward_kl_penalty_coeff"] for record in run.metrics] == pytest.approx([1e-3, 0.9e-3, 0.99e-3])


@pytest.mark.slow
def test_the_critics_own_keys(train, checkpoint):
    base = train({"algorithm": "ppo"}).metrics[0]
    keys = {"ppo_mini_batch_size": 2, "ppo_epochs": 3, "ppo_micro_batch_size_per_gpu": 1}
    run = train({"algorithm": "ppo", **{f"critic.{key}": value for key, value in keys.items()}})
    assert (len(run.critic_gradients), len(run.gradients)) == (6, 1)
    prompts = sum(len(line["prompt_ids"]) for line in run.rollouts())
    responses = sum(len(line["response_ids"]) - 1 for line in run.rollouts())
    assert run.metrics[0]["perf/computed_tokens"] == 4 * (prompts + responses) + prompts / 3 + responses
    summed = train({"algorithm": "ppo", "critic.loss_agg_mode": "token-sum"}).metrics[0]
    assert summed["critic/vf_loss"] == pytest.approx(base["critic/vf_loss"] * (responses + 12))


@pytest.mark.slow
def test_a_critic_from_another_checkpoint(train, refused, checkpoint):
    """Its frozen tower is not the actor's, so it must not be given the actor's cached features."""
    settings = {"algorithm": "ppo", f"{MODEL}.freeze": "vision", "critic.model.path": checkpoint("tiny_qwen3vl_moe")}
    cached, uncached = train(settings), train({**settings, f"{MODEL}.feature_cache_gb": 0})
    assert any("experts" in name for name in cached.critic_gradients[0])
    torch.testing.assert_close(cached.critic_gradients, uncached.critic_gradients, rtol=0, atol=0)
    assert "cannot read the prompts" in refused({**settings, "critic.model.path": checkpoint("tiny_smolvlm")})


OWN_CODE = """
import itertools

def above_the_mean(inputs, config):
    return inputs.spread(inputs.totals - inputs.totals.mean(dim=1, keepdim=True))

def plain_gradient(inputs, config):
    return -inputs.advantages * inputs.log_probs, {"surprise": -inputs.log_probs}

def one_number(inputs, config):
    return inputs.mask.sum()

calls = itertools.count()

def nan_loss_once(inputs, config):
    return -inputs.advantages * inputs.ratio + (float("nan") if next(calls) == 0 else 0)

def nan_gradient(inputs, config):
    return (inputs.log_probs - inputs.log_probs).sqrt()
"""
ESTIMATOR, LOSS = "algorithm.adv_estimator", f"{ACTOR}.policy_loss.loss_mode"


@pytest.fixture
def own(tmp_path, monkeypatch):
    (tmp_path / "my_code.py").write_text(OWN_CODE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["my_code.py:", "my_code:", "my_code."])
def test_an_estimator_and_a_loss_of_ones_own(train, checkpoint, own, place):
    run = train({ESTIMATOR: f"{place}above_the_mean", LOSS: f"{place}plain_gradient"})
    assert_run_equals_oracle(run, Oracle(checkpoint(), RECORDS, Settings(divide_by_deviation=False, loss="reinforce")))
    assert run.metrics[0]["actor/surprise"] > 1


@pytest.mark.slow
@pytest.mark.parametrize("key", [ESTIMATOR, LOSS])
def test_mistakes_in_ones_own_code(train, refused, own, capsys, key):
    assert "Did you mean one_number?" in refused({key: "my_code.py:one_numbr"})
    assert "There is no file" in refused({key: "other.py:one_number"})
    train({key: "my_code.py:one_number"}, status=1)
    assert "It must return one" in capsys.readouterr().err


@pytest.mark.slow
def test_a_non_finite_loss_skips_one_update_and_leaves_no_trace(train, own):
    run = train({LOSS: "my_code.py:nan_loss_once", f"{ACTOR}.ppo_epochs": 2})
    assert (run.metrics[0]["actor/skipped_updates"], run.metrics[0]["actor/loss"]) == (1, None)
    assert_same_weights(run.weights(), train().weights())


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "status"), [(2, 1), (4, 0)])
def test_non_finite_gradients_that_persist_end_the_run(train, own, capsys, limit, status):
    changes = {LOSS: "my_code.py:nan_gradient", "trainer.total_training_steps": 3, "trainer.max_nonfinite_steps": limit}
    run = train(changes, status=status)
    assert [record["actor/skipped_updates"] for record in run.metrics] == [1] * min(limit, 3)
    assert run.gradients == []
    assert ("2 steps in a row skipped a non-finite update" in capsys.readouterr().err) == bool(status)


def test_the_example_in_the_docs(train, tmp_path):
    (tmp_path / "mine.py").write_text(code_blocks("own-algorithms.md", "python")[0])
    run = train({ESTIMATOR: tmp_path / "mine.py:above_the_median", LOSS: tmp_path / "mine.py:unclipped"})
    assert run.metrics[0]["actor/ratio"] == 1
    assert run.metrics[0]["critic/advantages/min"] < 0 < run.metrics[0]["actor/grad_norm"]
