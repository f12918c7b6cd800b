"""Tests of continuous batching: what it costs on the traced GPU, and that preemption changes no result."""

import dataclasses
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.comparison import BOUND
from tests.support.engines import running
from tests.support.runs import ACTOR, MODEL, ROLLOUT
from tests.support.traced_gpu.child import run_traced
from tests.support.traced_gpu.runtime import join_fake_ranks
from tests.support.traced_gpu.workload import Workload
from trainer.layout.specs import model_specs
from workers.cluster.worker_process import WorkerProcess
from workers.rank import ROLE, RankContext
from workers.rollout.engine import SamplingParams
from workers.rollout.native.engine import NativeEngine
from workers.rollout.native.scheduler import Scheduler, count_rows

PROMPTS, N, PROMPT_LENGTH, LIMIT = 64, 5, 400, 2048
PAGES_OF_2B = 5240  # Qwen3-VL-2B's at the default share of an H100. The traced model is shallower, to save time.


def trace_uneven_responses(gpu):
    """Two steps and a greedy validation, with lognormal lengths. Another role has the device in between."""
    workload = Workload(ranks=1, groups=PROMPTS, layers=3, blocks=3)
    with tempfile.TemporaryDirectory() as folder:
        config = workload.config(Path(folder))
        spec, process = model_specs(config)["actor"], WorkerProcess(0)
        process.workers[ROLE] = RankContext(process, 1, spec.device, 0)
        join_fake_ranks(1)
        rollout = dataclasses.replace(config.actor_rollout_ref.rollout, keep_weights=True)
        engine = NativeEngine(process, spec, rollout, [1], False)
    engine.cache.limit, random, filled = PAGES_OF_2B, np.random.default_rng(0), []
    decode = engine.decoder.decode

    def watched(groups):
        sequences = [sequence for group in groups for sequence in group.sequences]
        before, replays = [len(own.tokens) for own in sequences], gpu.counts.graph_replays
        result = decode(groups)
        if engine.scheduler.waiting:
            kept = sum(len(own.tokens) for own in sequences) - sum(before)
            filled.append((kept, engine.config.max_num_seqs * max(1, gpu.counts.graph_replays - replays)))
        return result

    engine.decoder.decode = watched
    for step, temperature in enumerate([1.0, 1.0, 0.0]):
        engine.load_weights({name: torch.empty(shape, device="cuda") for name, shape in engine.shapes.items()})
        sampling, groups = SamplingParams(N, LIMIT, 0, step, temperature=temperature), []
        for prompt in workload.prompts(engine.model.family, PROMPT_LENGTH, step):
            group, lengths = sampling.group_request(prompt, N * prompt.row), random.lognormal(np.log(400), 0.8, N)
            limits = zip(group.requests, lengths.clip(1, LIMIT).astype(int).tolist(), strict=True)
            requests = tuple(dataclasses.replace(request, max_tokens=limit) for request, limit in limits)
            groups.append(dataclasses.replace(group, requests=requests))
        with gpu.phase("generation"):
            engine.submit(groups)
            while engine.scheduler.running or engine.scheduler.waiting:
                engine.step()
        engine.release_device()
    kept, rows = np.sum(filled, axis=0)
    return gpu.phases["generation"], kept / rows


@pytest.mark.slow
def test_few_graphs_full_rows_and_few_syncs_with_responses_of_uneven_length():
    counts, filled = run_traced(trace_uneven_responses)
    print(f"{counts.graph_captures} graphs, {filled:.1%} filled, {counts.graph_replays} passes, {counts.syncs}")
    assert counts.graph_captures <= 12
    assert filled >= 0.85
    assert counts.syncs.total() <= counts.graph_replays / 8


@pytest.mark.parametrize("family", ["tiny_qwen3vl", pytest.param("tiny_qwen3vl_moe", marks=pytest.mark.slow)])
def test_a_preempted_group_goes_on_as_if_nothing_had_happened(one_step, checkpoint, tmp_path, monkeypatch, family):
    settings = {**one_step, f"{MODEL}.path": checkpoint(family)}
    settings |= {f"{ACTOR}.router_replay.mode": "R3"} if family.endswith("moe") else {}
    sampling = SamplingParams(n=2, max_tokens=70, seed=0, step=1, repetition_penalty=1.1, ignore_eos=True)
    preempted, preempt = [], Scheduler.preempt_newest

    def watched(scheduler):
        preempted.append(count_rows(scheduler.running[-1:]))
        preempt(scheduler)

    monkeypatch.setattr(Scheduler, "preempt_newest", watched)
    with running(settings | {f"{ROLLOUT}.n": 2}, tmp_path) as rig:
        prompts = [prompt for prompt in rig.prompts if len(prompt) <= 65][:2]
        rig.roles.rollout.sync_weights()
        expected = rig.engine.generate(prompts, sampling)
        assert len(prompts) == 2 and not preempted
        rig.engine.cache.limit = 7  # Both groups start with 3 pages, and end with 5.
        actual = rig.engine.generate(prompts, sampling)
    assert preempted == [2]
    for group, other in zip(actual, expected, strict=True):
        torch.testing.assert_close(group.prompt_experts, other.prompt_experts)
        for response, unbroken in zip(group.responses, other.responses, strict=True):
            assert response.token_ids.tolist() == unbroken.token_ids.tolist()
            assert response.log_probs == pytest.approx(unbroken.log_probs, abs=BOUND)
            torch.testing.assert_close(response.experts, unbroken.experts)
