"""Groups that span several steps: by a token budget, or because an engine that runs ahead is interrupted."""

import copy
import math
from collections import Counter

import pytest
import torch

from tests.support.comparison import BOUND, assert_run_equals_oracle, assert_same_run
from tests.support.engines import case
from tests.support.episodes import EpisodeOracle, assert_episodes_equal_oracle, with_environment
from tests.support.formulas import Settings
from tests.support.oracle import Oracle
from tests.support.runs import ACTOR, FSDP, MODEL, ROLLOUT, read_lines, stopped_after
from tests.support.samples import RECORDS, record, write_records
from trainer.episodes.progress import GroupProgress
from trainer.rewards.requests import tokenized_group
from trainer.roles import reward_group
from workers.batch import Prompt, Response
from workers.rollout.engine import SamplingParams
from workers.rollout.requests import RequestResult

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
STEPS, BUDGET, MODE = "trainer.total_training_steps", f"{ROLLOUT}.partial_tokens", "trainer.v1.trainer_mode"
THRESHOLD, STRATEGY = (f"trainer.v1.sampler.max_off_policy_{name}" for name in ("threshold", "strategy"))
CORRECTED = {"rollout_correction": "token_is", "data.train_batch_size": 2, STEPS: 5}
PARTIAL = {**CORRECTED, BUDGET: 3}
SEPARATE = {MODE: "separate_async", "actor_rollout_ref.hybrid_engine": False}
FILTER = {"algorithm.filter_groups.enable": True, "reward.custom_reward_function.name": "score_unless_tied"}
WORST, CARRIED = "training/off_policy/trajectory_staleness_worst/max", "training/off_policy/carried_groups"


def remembering(base):
    class Remembering(base):
        """Finds which of its earlier weights sampled each token. `ages` has a list of those for each response."""

        def __init__(self, *arguments):
            super().__init__(*arguments, Settings(weight_level="token"))
            self.models, self.ages = [], []

        def step(self, lines):
            self.models.insert(0, copy.deepcopy(self.model))
            for line in map(getattr(self, "sampled_only", dict), lines):
                with torch.no_grad():
                    by_age = torch.stack([self.score(line, model)[0] for model in self.models])
                gaps, ages = (by_age - torch.tensor(line["rollout_log_probs"])).abs().min(dim=0)
                assert gaps.max() <= BOUND
                self.ages.append(ages.tolist())
            return super().step(lines)

    return Remembering


def trained(run):
    """Drops the steps that completed no group."""
    lines = [
        line for line in (run.folder / "metrics.jsonl").read_text().splitlines(keepends=True) if "actor/loss" in line
    ]
    (run.folder / "metrics.jsonl").write_text("".join(lines))
    return run


def all_lines(run):
    return [line for record in run.metrics for line in run.rollouts(record["training/global_step"])]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        pytest.param(SEPARATE, marks=exhaustive),
        *(pytest.param({"rollout": name}, marks=case(name).marks) for name in ("vllm", "sglang")),
    ],
    ids=str,
)
def test_each_token_keeps_the_log_prob_of_the_weights_that_drew_it(train, checkpoint, changes):
    run, oracle = trained(train({**PARTIAL, **changes})), remembering(Oracle)(checkpoint(), RECORDS)
    assert_run_equals_oracle(run, oracle, plain_sampling=False)
    assert all(ages == sorted(ages, reverse=True) for ages in oracle.ages)
    assert max(len(set(ages)) for ages in oracle.ages) > 1
    assert max(record["training/off_policy/trajectory_spans/max"] for record in run.metrics) == math.ceil(8 / 3)
    assert max(len(line["response_ids"]) for line in all_lines(run)) == 8  # The limit holds over all steps.


@slow
def test_episodes_go_on_across_steps(train, checkpoint):
    run = trained(train({**PARTIAL, BUDGET: 6, **with_environment("Scripted")}))
    oracle = remembering(EpisodeOracle)(checkpoint(), RECORDS)
    assert_episodes_equal_oracle(run, oracle, plain_sampling=False)
    assert max(len(set(ages)) for ages in oracle.ages) > 1


@slow
def test_without_updates_the_rewards_get_once_each_response_of_a_run_without_a_budget(train, monkeypatch):
    def scored(changes):
        seen = Counter()

        def noting(encoder, row, group, step):
            seen.update((row.number, tuple(own.token_ids), own.truncated) for own in group.responses)
            return tokenized_group(encoder, row, group, step)

        monkeypatch.setattr(reward_group, "tokenized_group", noting)
        run = train({**CORRECTED, f"{ACTOR}.optim.lr": 0.0, **changes})
        return seen, {(line["row"], tuple(line["response_ids"]), line["score"]) for line in all_lines(run)}

    (all_scored, whole), (some_scored, partial) = scored({}), scored({BUDGET: 3})
    assert len(partial) > 12 and partial < whole and some_scored < all_scored
    assert {truncated for _, tokens, truncated in some_scored if len(tokens) > 3} == {False, True}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        pytest.param("tiny_qwen3vl", {**FILTER, "data.gen_batch_size": 3}, marks=slow, id="surplus"),
        pytest.param("tiny_qwen3vl", {BUDGET: 4, **with_environment("Scripted")}, marks=slow, id="episodes"),
        pytest.param(
            "tiny_qwen3vl", {BUDGET: 4, **with_environment("Scripted"), **SEPARATE}, marks=exhaustive, id="ahead"
        ),
        pytest.param(
            "tiny_qwen3vl", {BUDGET: None, **with_environment("Scripted"), **SEPARATE}, marks=exhaustive, id="one_step"
        ),
        pytest.param("tiny_qwen3vl_moe", {f"{ACTOR}.router_replay.mode": "R3"}, marks=exhaustive, id="R3"),
    ],
)
def test_a_resumed_run_is_the_unbroken_one(train, checkpoint, tmp_path, family, changes):
    rows = [*RECORDS, record("Tied.", source="tied")]
    settings = {**PARTIAL, STEPS: 4, "trainer.save_freq": 2, f"{MODEL}.path": checkpoint(family), **changes}
    settings["data.train_files"] = write_records(tmp_path / "rows.parquet", rows)
    # Otherwise the tools' timing decides which episodes share a batch, and so how their log-probs are rounded.
    settings[f"{FSDP}.full_determinism"] = True
    unbroken = train(settings)
    assert unbroken.metrics[1].get(CARRIED, 1) and any("actor/loss" in own for own in unbroken.metrics[2:])
    assert_same_run(train(settings, into=stopped_after(2, unbroken, tmp_path / "stopped")), unbroken)


@slow
@pytest.mark.parametrize(
    ("before", "after"),
    [({}, {f"{ROLLOUT}.n": 2}), (with_environment("Forgetful", max_tokens_per_turn=1), {})],
    ids=["n", "environment"],
)
def test_groups_that_cannot_go_on_start_anew(train, caplog, before, after):
    settings = {**PARTIAL, STEPS: 1, "trainer.save_freq": 1, **before}
    first = train(settings)
    carried = first.metrics[0][CARRIED]
    resumed = train({**settings, STEPS: 2, **after}, into=first)
    assert carried and f"{carried} of the {carried} carried groups start anew" in caplog.text
    assert resumed.metrics[1][CARRIED] + resumed.metrics[1]["training/off_policy/trained_groups"] >= carried


@slow
def test_the_filters_surplus_is_carried_and_scored_once(train, tmp_path):
    rows = write_records(tmp_path / "rows.parquet", [*RECORDS, record("Tied.", source="tied")])
    settings = {**CORRECTED, **FILTER, STEPS: 2, "data.train_files": rows, "data.gen_batch_size": 5}
    carrying, dropping = train({**settings, BUDGET: 8}), train(settings)
    assert [record["train/num_gen_batches"] for record in dropping.metrics] == [1, 1]
    assert [record["train/discarded_groups"] for record in dropping.metrics] == [1, 1]
    assert [record["train/discarded_groups"] for record in carrying.metrics] == [1, 0]
    assert [record[WORST] for record in carrying.metrics] == [0, 1]
    assert sorted({line["row"] for line in all_lines(carrying)}) == [0, 1, 2, 3]


@slow
@pytest.mark.parametrize(
    ("metric", "changes"),
    [("tools", with_environment("Faulty")), ("rewards", {"reward.custom_reward_function.name": "score_or_fail"})],
    ids=["environment", "reward"],
)
def test_failures_end_a_run_by_their_share_of_a_batch_and_not_of_the_first_to_finish(train, tmp_path, metric, changes):
    """The bad row leaves room for one token, so no other group finishes with it."""
    bad, good = record("Go." * 12, answer="raises", source="down"), record("Go.")
    settings = {**PARTIAL, STEPS: 1, BUDGET: 1, f"{ROLLOUT}.max_model_len": 56, f"{ROLLOUT}.ignore_eos": True}
    settings |= {f"{ROLLOUT}.n": 16, "data.train_files": write_records(tmp_path / "rows.parquet", [bad, good])}
    (metrics,) = train(settings | changes).metrics
    assert (metrics[CARRIED], metrics[f"{metric}/failures/exception"]) == (1, 16)
    train(settings | changes | {"data.train_files": write_records(tmp_path / "bad.parquet", [bad] * 2)}, status=1)


@exhaustive
def test_a_group_that_is_begun_a_step_ahead_reaches_the_threshold_a_step_sooner(train):
    run = train({**PARTIAL, BUDGET: 1, THRESHOLD: 2, STRATEGY: "wait", **SEPARATE})
    assert [record["training/off_policy/trajectory_spans/max"] for record in run.metrics[2:]] == [1] * 3
    assert run.metrics[-1][WORST] == 1


@slow
def test_a_group_that_passes_the_threshold_is_dropped(train):
    settings = {**CORRECTED, MODE: "colocate_async", THRESHOLD: 2, "data.max_response_length": 40}
    dropping = train({**settings, STRATEGY: "drop"})
    assert any(record["training/off_policy/dropped_groups"] for record in dropping.metrics)
    assert max(record.get(WORST, 0) for record in dropping.metrics) == 1
    assert [len(dropping.rollouts(step)) for step in range(1, 6)] == [6] * 5


@slow
def test_a_group_that_reaches_the_threshold_is_finished(train):
    run = train({**PARTIAL, BUDGET: 1, THRESHOLD: 2, STRATEGY: "wait"})
    assert [record.get(WORST) for record in run.metrics[1:]] == [1] * 4
    assert max(len(line["response_ids"]) for line in all_lines(run)) > 2


@pytest.mark.parametrize(
    ("changes", "ahead"),
    [
        pytest.param({MODE: "colocate_async", f"{ROLLOUT}.max_num_seqs": 9}, 1, marks=slow, id="colocated"),
        pytest.param({**SEPARATE, "trainer.v1.separate_async.num_warmup_batches": 2}, 2, marks=slow, id="separate"),
        pytest.param({MODE: "colocate_async", THRESHOLD: 3, STRATEGY: "wait"}, 2, marks=exhaustive, id="wait"),
        pytest.param({MODE: "colocate_async", THRESHOLD: 2}, 1, marks=exhaustive, id="drop"),
        *(
            pytest.param({MODE: "colocate_async", "rollout": name}, 1, marks=case(name).marks, id=name)
            for name in ("vllm", "sglang")
        ),
    ],
)
def test_generation_runs_at_most_so_many_steps_ahead(train, one_step, checkpoint, tmp_path, changes, ahead):
    """Validation and saving interrupt the engine too, and validation sees only its own step's weights."""
    between = {"data.val_files": one_step["data.train_files"], "trainer.val_before_train": False}
    between |= {"trainer.validation_data_dir": tmp_path / "validated", f"{ROLLOUT}.val_kwargs.temperature": 1.0}
    between[f"{ROLLOUT}.val_kwargs.do_sample"] = True
    run = train({**CORRECTED, **between, "trainer.test_freq": 2, "trainer.save_freq": 3, **changes})
    oracle = remembering(Oracle)(checkpoint(), RECORDS)
    assert_run_equals_oracle(run, oracle, plain_sampling=False)
    assert [len(run.rollouts(step)) for step in range(1, 6)] == [6] * 5
    assert 0 < max(map(max, oracle.ages)) == max(record[WORST] for record in run.metrics) <= ahead
    for step in (2, 4):
        for line in read_lines(tmp_path / "validated" / f"{step}.jsonl"):
            expected = oracle.score(line, oracle.models[-1 - step])[0]
            assert line["rollout_log_probs"] == pytest.approx(expected.tolist(), abs=BOUND)


@slow
def test_groups_that_were_only_interrupted_still_fill_a_filtered_batch(train, tmp_path):
    rows = write_records(tmp_path / "rows.parquet", [record("Tied.", source="tied"), *RECORDS[:3]])
    settings = {
        **CORRECTED,
        **FILTER,
        STEPS: 2,
        MODE: "colocate_async",
        "algorithm.filter_groups.max_num_gen_batches": 1,
    }
    run = train({**settings, "data.train_files": rows, "data.shuffle": False, f"{ROLLOUT}.max_num_seqs": 3})
    assert sorted({line["row"] for line in run.rollouts()}) == [1, 2]


@exhaustive
def test_interrupted_episodes_go_on_and_resume(train, checkpoint):
    settings = {**CORRECTED, **with_environment("Scripted"), MODE: "colocate_async", "trainer.save_freq": 2}
    run = train(settings)
    assert_episodes_equal_oracle(run, remembering(EpisodeOracle)(checkpoint(), RECORDS), plain_sampling=False)
    resumed = train(settings, into=stopped_after(2, run, run.folder.with_name("stopped")))
    assert resumed.metrics[2][WORST] == 1


def test_earlier_tokens_keep_the_experts_that_they_were_sampled_with():
    prompt = Prompt(0, torch.ones(1, dtype=torch.long), torch.zeros(1, dtype=torch.bool), torch.zeros(1, 1), ())
    progress = GroupProgress(prompt, SamplingParams(n=1, max_tokens=5, seed=0, step=1))
    for tokens, fed, expert in ((3, 2, 7), (2, 4, 9)):
        progress.allow(tokens)
        response = Response.sampled([1] * tokens, [0] * tokens, (), torch.full((fed, 1, 1), expert))
        progress.add_result(0, RequestResult(0, response, False, torch.full((1, 1, 1), expert)))
    group = progress.group
    assert torch.cat([group.prompt.experts, group.responses[0].experts]).flatten().tolist() == [7, 7, 7, 9, 9]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({BUDGET: 3}, "partial_tokens trains on responses of older weights"),
        ({MODE: "colocate_async"}, "colocate_async trains on responses of older weights"),
        ({**PARTIAL, MODE: "colocate_async"}, "Remove actor_rollout_ref.rollout.partial_tokens"),
        ({**CORRECTED, MODE: "colocate_async", f"{FSDP}.full_determinism": True}, "depends on timing"),
        ({**CORRECTED, MODE: "colocate_async", THRESHOLD: 1}, "a group spans 2 steps"),
        ({**PARTIAL, THRESHOLD: 2}, "span 3 steps, and would always be dropped"),
        ({"data.gen_batch_size": 2}, "needs algorithm.filter_groups.enable=true"),
        ({**PARTIAL, "data.gen_batch_size": 5}, "more than the 4 training rows"),
        ({**CORRECTED, **SEPARATE, "trainer.v1.separate_async.parameter_sync_step": 4}, "must be 1"),
    ],
)
def test_refusals(refused, changes, expected):
    assert expected in refused(changes)
