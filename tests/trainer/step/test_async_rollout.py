"""`separate_async`: step k trains on responses from the weights that step k - 1 started with."""

import copy
import itertools
import json

import pytest
import torch

from tests.support import scores
from tests.support.comparison import BOUND, assert_run_equals_oracle, assert_same_run
from tests.support.formulas import Settings
from tests.support.oracle import Oracle
from tests.support.runs import ACTOR, MODEL, RANKS, ROLLOUT, read_lines, stopped_after
from tests.support.samples import RECORDS, write_records
from trainer.roles.generation import Generation
from trainer.roles.model_group import ModelWorkerGroup
from trainer.roles.rollout_group import RolloutWorkerGroup
from trainer.step.pending_rollout import FILE

MODE, STEPS = "trainer.v1.trainer_mode", "trainer.total_training_steps"
AHEAD = {MODE: "separate_async", "actor_rollout_ref.hybrid_engine": False, "rollout_correction": "token_is"}
SAVING = {**AHEAD, STEPS: 3, "data.train_batch_size": 2, "trainer.save_freq": 1}
TOKEN_IS = {"weight_level": "token"}
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


class LaggingOracle(Oracle):
    """Also holds each step's responses against the weights that it had a step earlier."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.earlier = copy.deepcopy(self.model)
        self.gaps_to_present = []

    def step(self, lines):
        assert self.largest_gap(lines, self.earlier) <= BOUND
        self.gaps_to_present.append(self.largest_gap(lines, self.model))
        self.earlier = copy.deepcopy(self.model)
        return super().step(lines)

    @torch.no_grad()
    def largest_gap(self, lines, model):
        return max((self.score(line, model)[0] - torch.tensor(line["rollout_log_probs"])).abs().max() for line in lines)


@pytest.fixture
def calls(monkeypatch):
    """When the driver starts generating, has waited for that, and updates the actor."""
    events = []

    def watch(owner, method):
        original = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *given: (original(*given), events.append(method))[0])

    watch(RolloutWorkerGroup, "start")
    watch(Generation, "wait")
    watch(ModelWorkerGroup, "update")
    return events


@slow
@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        ({}, TOKEN_IS),
        pytest.param({"rollout_correction": "bypass"}, {"bypass": True}, marks=exhaustive),
        pytest.param({"algorithm": "remax"}, {**TOKEN_IS, "estimator": "remax"}, marks=exhaustive),
        pytest.param({"algorithm": "ppo"}, {**TOKEN_IS, "estimator": "gae"}, marks=exhaustive),
        pytest.param({RANKS: 2}, TOKEN_IS, marks=exhaustive),
        pytest.param({"rollout": "vllm"}, TOKEN_IS, marks=[exhaustive, pytest.mark.backend("vllm")]),
        pytest.param({"rollout": "sglang"}, TOKEN_IS, marks=[exhaustive, pytest.mark.backend("sglang")]),
    ],
    ids=str,
)
def test_responses_are_one_step_old(train, checkpoint, calls, changes, settings):
    run = train({**AHEAD, STEPS: 3, "data.train_batch_size": 2, **changes})
    oracle = LaggingOracle(checkpoint(), RECORDS, Settings(**settings), reward=scores.compute_score)
    assert_run_equals_oracle(run, oracle, plain_sampling=False)
    assert min(oracle.gaps_to_present[1:]) > 100 * BOUND
    assert [record["training/staleness"] for record in run.metrics] == [0, 1, 1]
    order = [event for event, _ in itertools.groupby(calls)]  # A critic updates just before the actor.
    assert [order[at - 1] for at, event in enumerate(order) if event == "update"] == ["start", "start", "wait"]


@slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("tiny_qwen3vl", {}),
        pytest.param("tiny_qwen3vl_moe", {f"{ACTOR}.router_replay.mode": "R3"}, marks=exhaustive),
        pytest.param("tiny_qwen3vl_moe", {f"{ACTOR}.router_replay.mode": "R2"}, marks=exhaustive),
        pytest.param("tiny_qwen3vl", {"algorithm": "remax", f"{MODEL}.lora_rank": 2}, marks=exhaustive),
    ],
    ids=str,
)
def test_a_resumed_run_is_the_unbroken_one(train, one_step, checkpoint, tmp_path, family, changes):
    settings = {**SAVING, f"{MODEL}.path": checkpoint(family), **changes}
    settings |= {"data.val_files": one_step["data.train_files"], "trainer.test_freq": 2}
    settings["trainer.val_before_train"] = False
    unbroken = train(settings)
    assert_same_run(train(settings, into=stopped_after(1, unbroken, tmp_path / "stopped")), unbroken)


@exhaustive
def test_validation_sees_the_latest_weights_and_changes_nothing(train, one_step, checkpoint, tmp_path):
    validating = {"data.val_files": one_step["data.train_files"], "trainer.test_freq": 1}
    validating |= {"trainer.val_before_train": False, "trainer.validation_data_dir": tmp_path / "val"}
    run, without = train({**SAVING, **validating}), train(SAVING)
    oracle = Oracle(checkpoint(), RECORDS, Settings(**TOKEN_IS))
    for step in (1, 2, 3):
        assert run.rollouts(step) == without.rollouts(step)
        oracle.step(run.rollouts(step))
        for line in read_lines(tmp_path / "val" / f"{step}.jsonl"):
            assert line["response_ids"] == oracle.greedy(line["row"], 8)


@exhaustive
def test_the_filters_later_rounds_are_fresh_and_an_extended_run_is_a_longer_one(train, tmp_path):
    records = [{**record, "data_source": "tied" if row % 3 else "x"} for row, record in enumerate(RECORDS * 2)]
    settings = {**SAVING, "data.train_files": write_records(tmp_path / "rows.parquet", records)}
    settings |= {"algorithm.filter_groups.enable": True, "reward.custom_reward_function.name": "score_unless_tied"}
    unbroken = train(settings)
    rounds = [record["train/num_gen_batches"] for record in unbroken.metrics[1:]]
    assert max(rounds) > 1
    assert [record["training/staleness"] for record in unbroken.metrics[1:]] == [1 / count for count in rounds]
    assert_same_run(train(settings, into=train({**settings, STEPS: 1})), unbroken)


@exhaustive
@pytest.mark.parametrize(
    ("before", "after", "warning"),
    [
        ({MODE: "sync"}, {}, ""),
        ({}, {MODE: "sync"}, ""),
        ({}, {f"{ROLLOUT}.n": 2}, "The rows or the sampling changed"),
        ({}, {}, "Cannot read"),
    ],
    ids=str,
)
def test_without_usable_responses_it_generates_the_same_rows_anew(train, tmp_path, caplog, before, after, warning):
    unbroken = train({**SAVING, **before})
    stopped = stopped_after(1, unbroken, tmp_path / "stopped")
    file = stopped.folder / "global_step_1" / FILE
    assert file.exists() == (not before)
    if warning == "Cannot read":  # Only format 1 gets that far: checksums refuse a damaged file of a later one.
        file.write_bytes(file.read_bytes()[:100])
        file.with_name("checksums.json").unlink()
        index = file.with_name("checkpoint.json")
        index.write_text(json.dumps(json.loads(index.read_text()) | {"format_version": 1}))
    resumed = train({**SAVING, **after}, into=stopped)
    assert warning in caplog.text
    assert resumed.metrics[1]["training/rollout_probs_diff_max"] <= BOUND
    for step in (2, 3):
        assert {line["row"] for line in resumed.rollouts(step)} == {line["row"] for line in unbroken.rollouts(step)}


@exhaustive
def test_the_engine_is_still_held_against_the_trainer(train, capsys):
    train({**AHEAD, f"{ROLLOUT}.agreement_tolerance": 1e-12}, status=1)
    assert "the engine and the trainer disagree" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "fix"),
    [
        ({"actor_rollout_ref.hybrid_engine": True}, "Set actor_rollout_ref.hybrid_engine=false"),
        ({"rollout_correction": "none"}, "Set rollout_correction=token_is"),
        ({"trainer.executor": "inline"}, "Set trainer.executor=ray"),
    ],
    ids=str,
)
def test_what_cannot_be_combined_is_refused(refused, changes, fix):
    assert fix in refused({**AHEAD, **changes})
