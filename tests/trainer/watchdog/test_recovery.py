"""Restarts, signals and a full disk. Inline, where each costs only a step or two."""

import json
import os
import resource
import signal
import subprocess
import sys

import pytest

from conf.errors import RunFailure
from tests.support.comparison import assert_same_run
from tests.support.runs import ACTOR, RANKS, Run, as_arguments
from tests.support.trackers import tensorboard_series
from trainer.checkpoints.store import Checkpoint
from trainer.main_ppo import main
from trainer.step import log_prob_check
from trainer.step.ppo import PPOStep
from workers.training.fsdp.backend import FSDPBackend

STEPS = {"trainer.total_training_steps": 3, "data.train_batch_size": 2}
slow = pytest.mark.slow


@pytest.fixture
def before_call(monkeypatch):
    """Has `action` run before those calls of a method, counted from 1."""

    def arrange(owner, name, numbers, action):
        method, calls = getattr(owner, name), []

        def counted(*arguments):
            calls.append(None)
            if len(calls) in numbers:
                action()
            return method(*arguments)

        monkeypatch.setattr(owner, name, counted)

    return arrange


def fail():
    raise KeyError("a planted fault")


def restarts(run):
    return [own["from_step"] for own in json.loads((run.folder / "manifest.json").read_text())["restarts"]]


def checkpoints(run):
    return sorted(path.name for path in run.folder.glob("global_step_*"))


@pytest.mark.parametrize(
    ("save_freq", "expected"),
    [pytest.param(-1, [0, 0], marks=slow), pytest.param(2, [2, 2], marks=pytest.mark.exhaustive)],
)
def test_restarts_repeat_what_was_not_saved(train, one_step, before_call, save_freq, expected):
    changes = {**STEPS, "trainer.save_freq": save_freq, "data.val_files": one_step["data.train_files"]}
    unbroken = train(changes)
    before_call(FSDPBackend, "update", (3, 4), fail)
    run = train({**changes, "trainer.max_restarts": 2, "trainer.logger": "[tensorboard]"})
    assert_same_run(run, unbroken)
    assert restarts(run) == expected
    assert [step for step, _ in tensorboard_series(run.folder)["actor/loss"]] == [1, 2, 3]


def test_restarts_run_out(train, before_call, capsys):
    before_call(FSDPBackend, "update", (1, 2), fail)
    assert restarts(train({"trainer.max_restarts": 1}, status=1)) == [0]
    output = capsys.readouterr().err
    assert "Restart 1 of 1, from step 0." in output
    assert "Failed: actor rank 0 raised in update of step 1" in output and "KeyError: 'a planted fault'" in output


@pytest.mark.exhaustive
def test_a_restart_takes_this_runs_checkpoint_whatever_the_resume_mode(train, before_call):
    changes = {**STEPS, "trainer.save_freq": 1, "trainer.max_restarts": 2}
    unbroken, other = train(changes), train({**changes, "trainer.seed": 9})
    before_call(FSDPBackend, "update", (1, 3, 6, 8), fail)
    anew = train({**changes, "trainer.resume_mode": "disable"}, into=other)
    assert_same_run(anew, unbroken)
    assert restarts(anew) == [0, 1]

    path = {"trainer.resume_mode": "resume_path", "trainer.resume_from_path": unbroken.folder / "global_step_1"}
    branch = train({**changes, **path})
    assert restarts(branch) == [1, 2]
    assert [record["training/global_step"] for record in branch.metrics] == [2, 3]
    assert len({(run.folder / "final/model.safetensors").read_bytes() for run in (branch, unbroken)}) == 1


def test_the_drivers_own_failure_is_not_tried_again(train, before_call):
    before_call(PPOStep, "run", (1,), fail)
    assert restarts(train({"trainer.max_restarts": 1}, status=1)) == []


@pytest.mark.parametrize(
    "number", [pytest.param(signal.SIGTERM, marks=slow), pytest.param(signal.SIGINT, marks=pytest.mark.exhaustive)]
)
def test_a_signal_saves_the_step_under_way(train, before_call, capsys, number):
    unbroken, handler = train(STEPS), signal.getsignal(number)
    before_call(FSDPBackend, "update", (2,), lambda: signal.raise_signal(number))
    run = train(STEPS, status=128 + number)
    assert signal.getsignal(number) is handler
    assert f"Step 2 is saved in {run.folder}/global_step_2. To resume, run the same" in capsys.readouterr().err
    assert checkpoints(run) == ["global_step_2"] and not (run.folder / "final").exists()
    assert_same_run(train(STEPS, into=run), unbroken)


def test_a_signal_before_the_first_step_does_not_wait(train, before_call, capsys):
    before_call(FSDPBackend, "__init__", (1,), lambda: signal.raise_signal(signal.SIGTERM))
    assert checkpoints(train(status=143)) == []
    assert "Stopped by SIGTERM. There was no new step to save." in capsys.readouterr().err


@slow
def test_a_signal_ends_a_sweep(one_step, tmp_path, before_call, capsys):
    before_call(FSDPBackend, "update", (1,), lambda: signal.raise_signal(signal.SIGINT))
    settings = {**one_step, "device": "cpu", "trainer.executor": "inline", "trainer.default_local_dir": tmp_path}
    assert main(["-m", *as_arguments(settings), "trainer.seed=1,2"]) == 130
    first, second = capsys.readouterr().out.splitlines()[-2:]
    assert "interrupted" in first and "not started" in second
    assert checkpoints(Run(tmp_path / "0")) == ["global_step_1"]


def assert_only_step_1_is_left(run):
    assert checkpoints(run) == ["global_step_1"] and not list(run.folder.glob(".unfinished*"))
    assert Checkpoint.open(run.folder).step == 1 and restarts(run) == []


@slow
def test_a_file_that_cannot_grow_costs_no_checkpoint(train, before_call, capsys):
    changes = {**STEPS, "trainer.save_freq": 1, "trainer.max_actor_ckpt_to_keep": 1, "trainer.max_restarts": 1}
    unbroken, limits = train(changes), resource.getrlimit(resource.RLIMIT_FSIZE)
    before_call(FSDPBackend, "save", (2,), lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, limits[1])))
    try:
        run = train(changes, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot save step 2: File too large. The checkpoints that exist are whole." in capsys.readouterr().err
    assert_only_step_1_is_left(run)
    assert_same_run(train(changes, into=run), unbroken)


def test_a_full_disk_under_the_drivers_own_files(train, tmp_path, before_call, capsys):
    run = Run(tmp_path / "run")
    before_call(PPOStep, "run", (1,), lambda: (run.folder / "metrics.jsonl").symlink_to("/dev/full"))
    train({"trainer.save_freq": 1}, status=1, into=run)
    assert "Failed: The run's files cannot be written: No space left on device." in capsys.readouterr().err
    assert checkpoints(run) == [] and not list(run.folder.glob(".unfinished*"))


@slow
def test_a_full_disk_costs_no_checkpoint(train, tmp_path, capsys):
    changes = {**STEPS, RANKS: 2, "trainer.save_freq": 1, "trainer.max_actor_ckpt_to_keep": 1}
    changes |= {"trainer.max_restarts": 1, f"{ACTOR}.use_kl_loss": True}
    unbroken, disk = train(changes), tmp_path / "disk"
    size = sum(file.stat().st_size for file in (unbroken.folder / "global_step_3").rglob("*"))
    disk.mkdir()

    def mount(*words):
        return subprocess.run(["mount", *words, disk], capture_output=True).returncode == 0

    if not mount("-t", "tmpfs", "-o", f"size={int(1.5 * size)}", "tmpfs"):
        pytest.skip("needs the right to mount a small file system")
    try:
        run = train(changes, status=1, into=Run(disk / "run"))
        assert "No space left on device. The checkpoints that exist are whole." in capsys.readouterr().err
        assert_only_step_1_is_left(run)
        assert mount("-o", f"remount,size={5 * size}")
        assert_same_run(train(changes, into=run), unbroken)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_signal_holds_though_the_step_then_fails(train, before_call, capsys):
    before_call(PPOStep, "run", (1,), lambda: signal.raise_signal(signal.SIGTERM) or fail())
    train(status=143)
    assert "The run failed before it could save: 'a planted fault'" in capsys.readouterr().err


def test_a_workers_own_verdict_is_not_tried_again(train, before_call):
    def give_up():
        raise RunFailure("The reward hung in 16 of 16 calls.")

    before_call(FSDPBackend, "update", (1,), give_up)
    assert restarts(train({"trainer.max_restarts": 1}, status=1)) == []


@slow
def test_a_gap_that_only_warns_does_not_end_a_restarted_run(train, before_call, monkeypatch, caplog):
    difference = log_prob_check._difference
    before_call(
        PPOStep,
        "run",
        (2,),
        lambda: monkeypatch.setattr(log_prob_check, "_difference", lambda rollout: difference(rollout) + 1),
    )
    before_call(FSDPBackend, "update", (3,), fail)
    assert restarts(train({**STEPS, "trainer.save_freq": 1, "trainer.max_restarts": 1})) == [2]
    assert "At step 2 the engine's log-probs are" in caplog.text


TALKATIVE = """
import threading, time

def compute_score(solution_str, **row):
    print(solution_str)
    return len(solution_str)

def prepare():
    threading.Thread(target=time.sleep, args=(1e6,)).start()
"""


@slow
def test_neither_a_closed_pipe_nor_a_stuck_thread_keeps_a_run_from_ending_well(one_step, tmp_path):
    (tmp_path / "mine.py").write_text(TALKATIVE)
    settings = {**one_step, "device": "cpu", "trainer.executor": "inline", "trainer.default_local_dir": tmp_path}
    settings |= dict.fromkeys(("reward.custom_reward_function.path", "data.prepare.path"), tmp_path / "mine.py")
    words = [sys.executable, "-m", "trainer.main_ppo", *as_arguments(settings), "data.prepare.name=prepare"]
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as closed:
        assert subprocess.run(words, stdout=closed, stderr=closed, timeout=600).returncode == 0
    assert Run(tmp_path).metrics[0]["critic/score/max"] > 0
