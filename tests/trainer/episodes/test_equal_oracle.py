"""Episodes against plain Transformers: the tokens, the engine's log-probs, the update's, and the gradients."""

import pytest

from tests.support.engines import case
from tests.support.episodes import EpisodeOracle, assert_episodes_equal_oracle, runs_of, with_environment
from tests.support.formulas import Settings
from tests.support.gpu_stand_ins import flash_on_cpu, graphs_on_cpu
from tests.support.megatron_runs import layout, needs_megatron, with_gradients
from tests.support.runs import ACTOR, MODEL, RANKS, ROLLOUT, SEQUENCE
from tests.support.samples import ALL_FAMILIES, RECORDS, WIDE_WINDOW, record, records_for, write_records
from workers import fast_paths
from workers.device import Device

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
IN_CI = ("tiny_qwen3vl", "tiny_qwen25vl", "tiny_qwen35", "tiny_smolvlm", "tiny_gemma3")
# On two ranks each gets one of these groups, and neither prompt has an image.
ONE_SEES = [record("Open the door."), record("Guess.", answer="blind")]


def rows_for(family):
    if records_for(family) is RECORDS:
        return RECORDS[:2]
    return [record(own["prompt"][0]["content"], answer="blind") for own in records_for(family)[:2]]


@pytest.fixture
def episodes(train, checkpoint, tmp_path):
    """Trains on episodes of `Scripted`, and returns the run and its oracle."""

    def run(family="tiny_qwen3vl", changes=None, rows=None, settings=None):
        rows = rows or rows_for(family)
        job = {f"{MODEL}.path": checkpoint(family), "data.train_files": write_records(tmp_path / "rows.parquet", rows)}
        job |= {"data.train_batch_size": len(rows), f"{ROLLOUT}.n": 4, **with_environment("Scripted")}
        return train(job | (changes or {})), EpisodeOracle(checkpoint(family), rows, Settings(**settings or {}))

    return run


def test_one_to_four_turns_with_up_to_two_pictures(episodes):
    run, oracle = episodes(changes={f"{ROLLOUT}.n": 6})
    start = oracle.processor.tokenizer.convert_tokens_to_ids("<|vision_start|>")
    assert {len(runs_of(line, 1)) for line in run.rollouts()} == {1, 2, 3, 4}
    assert {own.count(start) for line in run.rollouts() for own in runs_of(line, 0)} == {0, 1, 2}
    assert_episodes_equal_oracle(run, oracle)


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=slow if name in IN_CI else exhaustive) for name in ALL_FAMILIES[1:]]
)
def test_each_family(episodes, family):
    assert_episodes_equal_oracle(*episodes(family))


@pytest.mark.parametrize(
    "family",
    [
        *(pytest.param(name, marks=slow) for name in ("tiny_qwen35", "tiny_gemma3")),
        pytest.param("tiny_qwen3vl", marks=exhaustive),
    ],
)
def test_a_gpus_paths(episodes, family, monkeypatch):
    """With stand-ins for the kernels. As on a GPU, a row that has ended samples on until the passes are over."""
    monkeypatch.setattr(Device, "has_flash", True)
    with flash_on_cpu(), graphs_on_cpu() as recorder:
        run, oracle = episodes(family, {"device": "cpu", f"{ROLLOUT}.max_num_seqs": 8})
    assert recorder.replays and not fast_paths.failures()
    assert_episodes_equal_oracle(run, oracle)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        pytest.param("tiny_qwen3vl", {}, marks=slow),
        pytest.param("tiny_qwen3vl", {SEQUENCE: 2}, marks=slow),
        pytest.param("tiny_qwen3vl", {f"{MODEL}.share_prefix": False}, marks=exhaustive),
        *(pytest.param(name, {}, marks=exhaustive) for name in IN_CI[1:]),
        *(pytest.param(name, {SEQUENCE: 2}, marks=exhaustive) for name in ("tiny_qwen35", "tiny_gemma3")),
    ],
    ids=str,
)
def test_two_ranks_of_which_one_has_no_image(episodes, family, changes):
    assert_episodes_equal_oracle(*episodes(family, {RANKS: 2, **changes}, ONE_SEES))


@needs_megatron
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        pytest.param("tiny_qwen3vl", {"cp": 2}, marks=slow),
        *(pytest.param("tiny_qwen3vl", sizes, marks=exhaustive) for sizes in ({}, {"tp": 2}, {"pp": 2})),
        pytest.param("tiny_qwen35", {"tp": 2}, marks=exhaustive),
    ],
    ids=str,
)
def test_megatron(episodes, family, sizes):
    run, oracle = episodes(family, {**layout(2, **sizes), "trainer.save_freq": 1}, ONE_SEES)
    assert_episodes_equal_oracle(with_gradients(run), oracle)


@pytest.mark.parametrize(
    ("engine", "family"),
    [
        *(case("vllm", name) for name in (*IN_CI[:-1], WIDE_WINDOW)),
        *(case("sglang", name) for name in IN_CI[:3]),
    ],
)
def test_external_engines(episodes, engine, family):
    assert_episodes_equal_oracle(*episodes(family, {"rollout": engine}))


KL = {f"{ACTOR}.use_kl_loss": True, f"{ACTOR}.kl_loss_coef": 0.1, f"{ACTOR}.entropy_coeff": 0.01}


@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        pytest.param({"algorithm": "ppo"}, {"estimator": "gae"}, marks=slow),
        pytest.param(
            {**KL, "rollout_correction": "token_is", f"{ACTOR}.ppo_epochs": 2},
            {"kl_coef": 0.1, "entropy_coeff": 0.01, "weight_level": "token", "epochs": 2},
            marks=slow,
        ),
    ],
    ids=["ppo", "kl_and_correction"],
)
def test_losses_count_only_sampled_tokens(episodes, changes, settings):
    assert_episodes_equal_oracle(*episodes(changes=changes, settings=settings))


@pytest.mark.parametrize("mode", [pytest.param("R3", marks=slow), pytest.param("R2", marks=exhaustive)])
def test_routing_replay(episodes, mode):
    assert_episodes_equal_oracle(*episodes("tiny_qwen3vl_moe", {f"{ACTOR}.router_replay.mode": mode}))
