import dataclasses
import re

import pytest
import torch

from tests.support.engines import case, shift_native_positions, shifted
from tests.support.runs import ACTOR, ROLLOUT
from workers.actor import ActorWorker
from workers.models.families.qwen import QwenFamily
from workers.rollout.client import engine as client

TENSOR = "model.visual.blocks.1.attn.proj.weight"
TRUNCATED = {f"{ROLLOUT}.top_k": 50, f"{ROLLOUT}.top_p": 0.9}


@pytest.fixture
def offset_in_the_native_engine(monkeypatch):
    shift_native_positions(monkeypatch)


def assert_stopped(run, capsys):
    message = capsys.readouterr().err
    assert re.search(r"At step 1 the engine and the trainer disagree.* on row [023] ", message)
    assert "The usual causes" in message
    assert not list(run.folder.glob("global_step_*"))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        TRUNCATED,
        pytest.param({"rollout_correction": "bypass", f"{ACTOR}.ppo_mini_batch_size": 2}, marks=pytest.mark.slow),
        pytest.param({f"{ROLLOUT}.calculate_log_probs": False}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_position_offset_stops_the_first_step(train, capsys, offset_in_the_native_engine, changes):
    """Wrong positions raise no error, and would only make the run learn badly."""
    assert_stopped(train({**changes, "trainer.save_freq": 1}, status=1), capsys)


@pytest.mark.slow
def test_the_tolerance_can_be_raised(train, offset_in_the_native_engine):
    assert train({f"{ROLLOUT}.agreement_tolerance": 5}).metrics[0]["rollout_corr/k3_kl"] > 1e-4


@pytest.mark.parametrize("engine", [case("vllm"), case("sglang")])
def test_a_position_offset_in_the_trainer_is_seen_by_an_engine_that_counts_for_itself(
    train, capsys, monkeypatch, engine
):
    positions = QwenFamily.positions
    monkeypatch.setattr(QwenFamily, "positions", lambda own, slots, *rest: shifted(positions(own, slots, *rest), slots))
    assert_stopped(train({"rollout": engine}, status=1), capsys)


@pytest.mark.parametrize("engine", [case("vllm", in_ci=True), case("sglang")])
def test_an_unsynced_vision_tensor_stops_the_first_step(train, capsys, monkeypatch, engine):
    load = client.EngineClient._load
    monkeypatch.setattr(
        client.EngineClient,
        "_load",
        lambda own, bucket: load(
            own, {name: tensor for name, tensor in bucket.items() if "blocks.1.attn.proj" not in name}
        ),
    )
    assert_stopped(train({"rollout": engine, f"{ROLLOUT}.sleep_level": 1, **TRUNCATED}, status=1), capsys)


@pytest.mark.parametrize("engine", [case("vllm"), case("sglang")])
def test_another_prompt_length_names_the_row(train, capsys, monkeypatch, engine):
    message_for = client.message_for

    def longer(group, *arguments, **options):
        message = message_for(group, *arguments, **options)
        return dataclasses.replace(message, token_ids=message.token_ids + [5] * (group.prompt.row == 1))

    monkeypatch.setattr(client, "message_for", longer)
    train({"rollout": engine}, status=1)
    assert "tokens in the prompt of row 1, and the trainer" in capsys.readouterr().err


@pytest.mark.parametrize("first_bad_sync", [1, 2])
def test_a_wrong_vision_tensor_stops_the_first_step_and_warns_in_a_later_one(
    train, capsys, caplog, monkeypatch, first_bad_sync
):
    gather, syncs = ActorWorker.weights_for_engine, []

    def planted(actor, names):
        syncs.append(bucket := gather(actor, names))
        return bucket | ({TENSOR: torch.zeros_like(bucket[TENSOR])} if len(syncs) >= first_bad_sync else {})

    monkeypatch.setattr(ActorWorker, "weights_for_engine", planted)
    run = train({"trainer.total_training_steps": 2}, status=int(first_bad_sync == 1))
    if first_bad_sync == 1:
        assert_stopped(run, capsys)
    else:
        assert "At step 2 the engine's log-probs are" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        TRUNCATED,
        {f"{ROLLOUT}.repetition_penalty": 1.5},
        {"rollout_correction": "bypass", f"{ACTOR}.ppo_mini_batch_size": 1},
    ],
    ids=str,
)
def test_an_expected_gap_is_no_alarm(train, caplog, changes):
    """Truncation, penalties and earlier updates all make the engine's log-probs differ from the trainer's."""
    run = train({**changes, "trainer.total_training_steps": 2})
    assert min(record["training/rollout_probs_diff_max"] for record in run.metrics) > 1e-3
    assert "log-probs" not in caplog.text


@pytest.mark.parametrize(
    "changes", [{}, pytest.param(TRUNCATED, marks=pytest.mark.slow)], ids=["own responses", "probe"]
)
def test_a_gap_that_would_only_warn_does_not_end_a_resumed_run(train, caplog, capsys, request, changes):
    settings = {**changes, "trainer.save_freq": 1, f"{ROLLOUT}.n": 2}
    run = train(settings)
    request.getfixturevalue("offset_in_the_native_engine")
    train({**settings, "trainer.total_training_steps": 2}, into=run)
    assert "At step 2 the engine's log-probs are" in caplog.text
    if changes:  # The level has risen, as in an unbroken run. Another tolerance is checked anew.
        train({**settings, "trainer.total_training_steps": 3}, into=run)
        assert "At step 3 the engine's" not in caplog.text
        train({**settings, "trainer.total_training_steps": 4, f"{ROLLOUT}.agreement_tolerance": 1e-3}, 1, run)
        assert "At step 4 the engine and the trainer disagree" in capsys.readouterr().err
