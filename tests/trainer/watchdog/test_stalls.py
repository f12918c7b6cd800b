"""What the watchdog says of a worker that hangs, dies or lacks memory, and that it leaves a slow one alone."""

import contextlib
import importlib.util
import re
import subprocess
import sys
import time

import pytest

from conf.schema import Config
from conf.setting import walk
from tests.support.faults import HURRY, seconds_since_fault
from tests.support.runs import ACTOR, ROLLOUT, as_arguments
from trainer.watchdog.diagnosis import Phase, diagnose_error, diagnose_stall
from trainer.watchdog.monitored_executor import WorkerStatus
from trainer.watchdog.phases import KEYS_TO_LOWER, keys_to_lower
from workers.liveness import progress
from workers.liveness.flight_recorder import OPEN
from workers.liveness.heartbeat import WORKER, Heartbeat
from workers.liveness.node_probe import ProcessStatus
from workers.training.fsdp.backend import FSDPBackend

LIMIT = {"trainer.phase_timeout_s": 8}
APART = {"actor_rollout_ref.hybrid_engine": False, f"{ROLLOUT}.nnodes": 1}
slow = pytest.mark.slow


def named(output):
    return set(re.findall(r"\w+ rank \d", output))


@slow
def test_a_worker_that_sleeps_for_ever_in_weight_sync(disturbed):
    """The actor's other rank waits in the gathering, and the engine's pool for the bucket."""
    run, output = disturbed("actor", "sleeping", "weight sync", LIMIT | APART)
    assert seconds_since_fault(run.folder) < 8 + 30
    assert "Failed: actor rank 1 is behind: no progress in weight sync of step 2 for 8 s" in output
    assert named(output) == {"actor rank 1"}
    assert "Ranks that wait for it: 3." in output
    assert re.search(r"most recent call first:\n.*faults.py\", line \d+ in sleeping", output)

    saved = {file.stem: file.read_text() for file in (run.folder / "failures/1").iterdir()}
    ranks = {f"{pool}_rank{rank}" for pool in ("actor", "rollout", "reward") for rank in (0, 1)}
    assert saved.keys() == ranks | {"cause", "driver"}
    behind, waiting = (re.search(r"gloo:\w+ number (\d+) .*, (.*)", saved[f"actor_rank{rank}"]) for rank in (1, 0))
    assert (int(waiting[1]) - int(behind[1]), behind[2], waiting[2]) == (1, "finished", "not finished")
    assert "in receive_weights" in saved["rollout_rank0"] and "gloo:broadcast" in saved["rollout_rank0"]


@slow
def test_a_worker_that_exits_in_the_middle_of_a_step(disturbed):
    run, output = disturbed("actor", "exiting", "update")
    assert seconds_since_fault(run.folder) < 30
    assert "Failed: actor rank 1 died in update of step 2" in output
    assert named(output) == {"actor rank 1", "rollout rank 1"}
    assert "Last collective: gloo:all_gather" in (run.folder / "failures/1/actor_rank0.txt").read_text()


@slow
def test_a_rank_that_holds_the_gil_still_gives_its_stack(disturbed):
    _, output = disturbed("actor", "spinning", "save", LIMIT)
    assert "Failed: actor rank 1 is behind: no progress in save of step 2" in output
    assert "in spinning" in output


@slow
def test_start_up_has_a_limit_of_its_own(disturbed):
    """The other rank waits at the meeting point."""
    limits = {"trainer.phase_timeout_s": 1, "trainer.startup_timeout_s": 10}
    _, output = disturbed("actor", "sleeping", "start-up", limits)
    assert "actor rank 1 is behind: no progress in start-up for 10 s (trainer.startup_timeout_s)" in output
    assert named(output) == {"actor rank 1"}


@slow
def test_a_slow_rank_is_left_alone_and_so_is_the_one_that_waits_for_it(disturbed):
    run, _ = disturbed("actor", "dawdling", "update", LIMIT, status=0)
    assert run.metrics[1]["timing_s/update_actor"] * HURRY > 1.5 * 8
    assert not (run.folder / "failures").exists()


@pytest.mark.exhaustive
def test_a_reward_whose_calls_add_up_to_more_than_the_limit_is_left_alone(train, tmp_path):
    (tmp_path / "reward.py").write_text("import time\ndef compute_score(**row):\n  time.sleep(0.8)\n  return 1")
    run = train({"reward.custom_reward_function.path": tmp_path / "reward.py", "trainer.phase_timeout_s": 6})
    assert run.metrics[0]["timing_s/reward"] > 1.5 * 6


@slow
def test_out_of_memory_names_the_phase_and_its_keys(disturbed):
    _, output = disturbed("rollout", "exhausting", "generation")
    assert "Failed: actor rank 1 ran out of memory in generation of step 2" in output
    assert f"Lower one of {ROLLOUT}.max_num_seqs" in output


@pytest.mark.parametrize(
    "error",
    [
        "torch.OutOfMemoryError('CUDA out of memory. Tried to allocate 58.00 GiB')",
        pytest.param("MemoryError()", marks=slow),
    ],
)
def test_each_kind_of_out_of_memory(train, tmp_path, capsys, error):
    (tmp_path / "loss.py").write_text(f"import torch\ndef large(inputs, config):\n  raise {error}")
    train({f"{ACTOR}.policy_loss.loss_mode": f"{tmp_path}/loss.py:large"}, status=1)
    output = capsys.readouterr().err
    assert "actor rank 0 ran out of memory in update of step 1" in output
    assert f"Lower one of {ACTOR}.ppo_micro_batch_size_per_gpu" in output


def test_an_engine_without_room_for_its_cache_is_not_told_to_take_less():
    worker = WorkerStatus("rollout", 0, ["rollout"], "start-up", [], has_died=False, is_cut_off=False)
    text = diagnose_error(worker, "ValueError: No available memory for the cache blocks.", Phase("start-up", None)).text
    assert "rollout rank 0 ran out of memory in start-up" in text and "raise its gpu_memory_utilization" in text


def worker(rank, phase="update", state="running", is_waiting=True, is_cut_off=False):
    collective = OPEN if is_waiting else "finished"
    processes = [ProcessStatus("actor", rank, WORKER, "here", 1, state, 0, 0, "", collective)] if state else []
    return WorkerStatus("actor", rank, ["actor"], phase, processes, has_died=False, is_cut_off=is_cut_off)


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (worker(1, phase=None, is_waiting=False), "actor rank 1 left out a collective"),
        (worker(1, state=None), "actor rank 1 has not started"),
        (worker(1, is_cut_off=True), "actor rank 1 is on a node that does not answer"),
        (worker(1, state="stopped"), "actor rank 1 is frozen"),
        (worker(1), "actor rank 0 waits in a collective, as all busy ranks do"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_who_is_named_while_the_first_rank_waits(second, expected):
    text = diagnose_stall([worker(0), second], Phase("update", 3), "9 s", driver_stack="").text
    assert text.startswith(expected) and len(named(text)) == 1


def test_every_key_to_lower_exists():
    advised = {key for phase in (*KEYS_TO_LOWER, "any other") for key in keys_to_lower(phase)}
    assert advised - {key for key, _, _ in walk(Config())} == set()


@slow
def test_inline_a_hang_is_interrupted(train, monkeypatch, capsys):
    monkeypatch.setattr(FSDPBackend, "gather", lambda *_: time.sleep(1e6))
    train({"trainer.phase_timeout_s": 4}, status=1)
    output = capsys.readouterr().err
    assert "Failed: actor rank 0 is behind: no progress in weight sync of step 1" in output
    assert "in weights_for_engine" in output


@pytest.mark.exhaustive
def test_the_driver_is_watched_too(train, monkeypatch, capsys):
    monkeypatch.setattr("trainer.step.ppo.compute_advantages", lambda *_: time.sleep(1e6))
    train({"trainer.phase_timeout_s": 4, "trainer.max_restarts": 1}, status=1)
    output = capsys.readouterr().err
    assert "Failed: The driver is stuck" in output and "trainer/step/ppo.py" in output
    assert "Restart" not in output


@pytest.mark.exhaustive
def test_a_driver_that_cannot_be_interrupted_exits(one_step, tmp_path):
    (tmp_path / "loss.py").write_text(
        "import signal, time\ndef deaf(inputs, config):\n"
        "  signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])\n  time.sleep(1e6)"
    )
    settings = {**one_step, **LIMIT, "trainer.executor": "inline", f"{ACTOR}.policy_loss.loss_mode": "loss.py:deaf"}
    words = [sys.executable, "-m", "trainer.main_ppo", "device=cpu", *as_arguments(settings)]
    result = subprocess.run(words, capture_output=True, text=True, cwd=tmp_path, timeout=300)
    assert result.returncode == 1
    assert "Failed: actor rank 0 is behind: no progress in update of step 1" in result.stderr


def test_looking_for_a_module_again_is_no_progress(tmp_path):
    with contextlib.closing(Heartbeat(tmp_path, "actor", 0)):
        for _ in range(3):
            assert importlib.util.find_spec("no_such_module") is None
        assert progress.count() == 1
