"""Tests of decoding through CUDA graphs. Without a GPU, a recorded list of PyTorch's calls replaces the graph."""

import pytest
import torch

from tests.support.comparison import BOUND
from tests.support.gpu_stand_ins import ListRecorder
from tests.support.runs import ACTOR, MODEL, ROLLOUT
from tests.support.samples import EACH_FAMILY
from workers.device import Device, bmm_fp32
from workers.rollout.native.kv_cache import DecodeLayout

EAGER = {f"{ROLLOUT}.enforce_eager": True}


@pytest.fixture
def recorder(monkeypatch):
    recorder = ListRecorder()
    monkeypatch.setattr(Device, "graph_capturer", lambda *_: recorder.record)
    return recorder


def assert_same_responses(run, expected, steps=1):
    for step in range(1, steps + 1):
        for line, other in zip(run.rollouts(step), expected.rollouts(step), strict=True):
            assert line["response_ids"] == other["response_ids"]
            assert line["rollout_log_probs"] == pytest.approx(other["rollout_log_probs"], abs=BOUND)


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_responses_that_end_join_and_meet_new_weights(train, checkpoint, one_step, recorder, family):
    changes = {f"{MODEL}.path": checkpoint(family), f"{ROLLOUT}.max_num_seqs": 16, f"{ROLLOUT}.n": 4}
    changes |= {"data.train_files": f"{one_step['data.train_files']}#8", "data.train_batch_size": 8}
    changes |= {"data.max_response_length": 16, "trainer.total_training_steps": 2}
    changes |= {f"{ACTOR}.router_replay.mode": "R3"} if family.endswith("moe") else {}
    expected = train(changes | EAGER)
    assert not recorder.recordings
    run = train(changes)
    assert recorder.replays > recorder.recordings > 2
    assert_same_responses(run, expected, steps=2)
    assert run.metrics[1]["actor/grad_norm"] == pytest.approx(expected.metrics[1]["actor/grad_norm"], rel=BOUND)


@pytest.mark.slow
def test_one_capture_serves_until_the_cache_grows(train, recorder):
    changes = {f"{ROLLOUT}.ignore_eos": True, "data.max_response_length": 100, f"{MODEL}.lora_rank": 2}
    assert_same_responses(train(changes), train(changes | EAGER))
    assert (recorder.recordings, recorder.replays) == (2, 99 - 2)


def test_a_capture_that_froze_a_value_stops_the_run(train, recorder, monkeypatch, capsys):
    advance = DecodeLayout.advance

    def reallocating_its_index(layout):
        layout.write_index = layout.write_index.clone()
        advance(layout)

    monkeypatch.setattr(DecodeLayout, "advance", reallocating_its_index)
    train({f"{ROLLOUT}.ignore_eos": True}, status=1)
    assert f"set {ROLLOUT}.enforce_eager=true" in capsys.readouterr().err


def test_a_gpus_scores_are_fp32_without_a_copy_of_the_keys(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    with torch._subclasses.FakeTensorMode():
        keys = torch.empty(3, 32, 64, dtype=torch.bfloat16, device="cuda")
        scores = bmm_fp32(torch.empty(3, 2, 32, dtype=torch.bfloat16, device="cuda"), keys)
    assert (scores.shape, scores.dtype) == ((3, 2, 64), torch.float32)
