"""vLLM and SGLang generate in another process, which must be watched too."""

import os
import signal

import pytest

from tests.support.engines import case
from tests.support.processes import assert_all_ended, workers_of
from tests.support.runs import ROLLOUT
from workers.liveness import node_probe
from workers.liveness.heartbeat import WORKER, Heartbeat
from workers.rollout.client.process import EngineProcess

TOKENS = 40


@pytest.mark.parametrize("engine", [case("vllm"), case("sglang")])
def test_each_token_is_progress_and_a_frozen_engine_is_named(train, monkeypatch, capsys, engine):
    call, counts, children = EngineProcess.call, [], []

    def ticks():
        session_id = Heartbeat.current.folder.name.rpartition("-")[2]
        children[:] = [process for process in node_probe.read(session_id) if process.kind != WORKER]
        return sum(process.ticks for process in children)

    def watched(process, method, *arguments):
        if method == "begin_generating":
            counts.append(ticks())
        if method == "step" and len(counts) == 3:
            os.kill(process.pid, signal.SIGSTOP)
        return call(process, method, *arguments)

    monkeypatch.setattr(EngineProcess, "call", watched)
    changes = {"rollout": engine, "trainer.total_training_steps": 3, "trainer.phase_timeout_s": 30}
    run = train({**changes, "data.max_response_length": TOKENS, f"{ROLLOUT}.ignore_eos": True}, status=1)
    assert counts[2] - counts[1] >= TOKENS
    output = capsys.readouterr().err
    assert "actor rank 0 is frozen by a signal: no progress in generation of step 3" in output
    assert "It is also rollout rank 0." in output and "Stack of its engine" in output and "in serve" in output
    assert_all_ended([{"pid": process.pid} for process in children])
    assert {worker["pid"] for worker in workers_of(run.folder)} & {process.pid for process in children}
