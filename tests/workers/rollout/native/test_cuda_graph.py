"""Tests of decoding through CUDA graphs. Without a GPU, a recorded list of PyTorch's calls replaces the graph."""

import json
import math

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from tests.support.comparison import BOUND
from tests.support.engines import running
from tests.support.gpu_stand_ins import flash_on_cpu, graphs_on_cpu
from tests.support.runs import ACTOR, MODEL, ROLLOUT
from tests.support.samples import EACH_FAMILY
from workers.device import Device
from workers.rollout.native.cuda_graph import batch_sizes
from workers.rollout.native.paged_attention import KernelLayout

PORTABLE = {f"{MODEL}.override_config.attn_implementation": "sdpa"}


@pytest.fixture
def recorder(monkeypatch):
    monkeypatch.setattr(Device, "has_flash", True)
    monkeypatch.setattr("workers.fast_paths._causes", {})
    for name, answer in {"prepacks": False, "joins_weights": True}.items():
        monkeypatch.setattr(f"workers.rollout.native.model.{name}", lambda spec, answer=answer: answer)
    with flash_on_cpu(), graphs_on_cpu() as recorder:
        yield recorder


def assert_same_responses(run, expected, steps=1):
    for step in range(1, steps + 1):
        for line, other in zip(run.rollouts(step), expected.rollouts(step), strict=True):
            assert line["response_ids"] == other["response_ids"]
            assert line["rollout_log_probs"] == pytest.approx(other["rollout_log_probs"], abs=BOUND)


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_one_graph_a_batch_size_serves_responses_that_end_join_and_meet_new_weights(
    train, checkpoint, one_step, recorder, family
):
    changes = {f"{MODEL}.path": checkpoint(family), f"{ROLLOUT}.max_num_seqs": 12, f"{ROLLOUT}.n": 4}
    changes |= {"data.train_files": f"{one_step['data.train_files']}#4", "data.train_batch_size": 4}
    changes |= {"data.max_response_length": 18, "trainer.total_training_steps": 2, f"{ROLLOUT}.keep_weights": True}
    changes |= {f"{ACTOR}.router_replay.mode": "R3"} if family.endswith("moe") else {}
    expected = train(changes | PORTABLE)
    assert not recorder.recordings
    run = train(changes)
    assert recorder.recordings == len([8, 12]) and recorder.replays > 50
    assert_same_responses(run, expected, steps=2)
    assert run.metrics[1]["actor/grad_norm"] == pytest.approx(expected.metrics[1]["actor/grad_norm"], rel=BOUND)


@pytest.mark.slow
def test_a_graph_outlives_the_caches_growth_but_not_the_weights(train, recorder):
    changes = {f"{ROLLOUT}.ignore_eos": True, "data.max_response_length": 70, "data.train_batch_size": 1}
    changes |= {f"{ROLLOUT}.repetition_penalty": 1.2, f"{ROLLOUT}.top_p": 0.9, "trainer.total_training_steps": 2}
    assert_same_responses(train(changes), train(changes | PORTABLE), steps=2)
    assert recorder.recordings == 2 + 1  # The first step's log-prob check samples without the penalty and top-p.


def test_a_capture_that_froze_a_value_is_given_up_and_recorded(train, recorder, monkeypatch):
    def frozen_in_a_capture(layout, index):
        begin_pass(layout, torch.ones_like(index) if _get_current_dispatch_mode() is recorder else index)

    begin_pass = KernelLayout.begin_pass
    monkeypatch.setattr(KernelLayout, "begin_pass", frozen_in_a_capture)
    run = train({f"{ROLLOUT}.ignore_eos": True})
    assert recorder.replays == 2
    assert "CUDA graphs" in json.loads((run.folder / "manifest.json").read_text())["failed_fast_paths"]
    assert run.metrics[0]["training/rollout_probs_diff_max"] < 1e-5


def test_a_capture_that_raises_is_given_up_and_recorded(train, recorder, monkeypatch):
    def capture(work):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(Device, "graph_capturer", lambda _: capture)
    run = train({f"{ROLLOUT}.ignore_eos": True})
    assert "CUDA graph capture" in json.loads((run.folder / "manifest.json").read_text())["failed_fast_paths"]
    assert run.metrics[0]["training/rollout_probs_diff_max"] < 1e-5


def test_an_engine_that_joins_weights_keeps_no_view_of_a_bucket(one_step, tmp_path, recorder):
    with running(one_step, tmp_path) as rig:
        shapes = rig.engine.shapes
        parts = torch.zeros(sum(map(math.prod, shapes.values()))).split(list(map(math.prod, shapes.values())))
        rig.engine.load_weights({name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)})
        storages = [weight.untyped_storage() for weight in rig.engine.model.weights.values()]
        assert sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()) == rig.engine.model.size


def test_enforce_eager_captures_nothing(train, recorder):
    train({f"{ROLLOUT}.enforce_eager": True})
    assert not recorder.recordings


@pytest.mark.parametrize(
    ("rows", "chosen", "sizes"),
    [(256, None, [8, 32, 64, 128, 192, 256]), (5, None, [5]), (40, [16, 2, 64], [2, 16, 40])],
)
def test_batch_sizes(rows, chosen, sizes):
    assert batch_sizes(rows, chosen) == sizes
