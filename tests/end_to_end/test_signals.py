"""A driver in a process of its own, with real Ray, and signals from outside."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.support.processes import assert_all_ended, workers_of
from tests.support.runs import as_arguments
from trainer.checkpoints.store import Checkpoint

PATIENCE_S = 300


class Driver:
    """Of a long run that has taken its first step."""

    def __init__(self, process, folder):
        self.process, self.folder = process, folder / "run"
        self.wait_until(lambda: (self.folder / "metrics.jsonl").exists())
        self.workers = workers_of(self.folder)
        # On a joined cluster the workers are not its children, and a node's guard is nobody's.
        roots = [psutil.Process(pid) for pid in (process.pid, *(worker["pid"] for worker in self.workers))]
        family = {member for root in roots for member in (root, *root.children(recursive=True))}
        self.family = [{"pid": member.pid} for member in family]

    @property
    def output(self):
        return (self.folder.parent / "output").read_text()

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, self.output
            time.sleep(0.1)

    def freeze_the_actor(self):
        os.kill(next(worker["pid"] for worker in self.workers if worker["role"] == "actor"), signal.SIGSTOP)

    def assert_ends(self, status, within_s):
        assert self.process.wait(within_s) == status, self.output
        assert_all_ended(self.family)


@pytest.fixture
def start(one_step, tmp_path):
    settings = {"device": "cpu", **one_step, "trainer.total_training_steps": 10**4, "trainer.default_local_dir": "run"}
    words = [sys.executable, "-m", "trainer.main_ppo", "reward.num_workers=1", *as_arguments(settings)]
    with contextlib.ExitStack() as stack:

        def run(*arguments, environment=None):
            output = stack.enter_context((tmp_path / "output").open("w"))
            options = {"stdout": output, "stderr": output, "cwd": tmp_path, "env": environment, "process_group": 0}
            process = stack.enter_context(subprocess.Popen([*words, *arguments], **options))
            stack.callback(process.kill)
            return Driver(process, tmp_path)

        yield run


@pytest.mark.parametrize(
    ("number", "executor"),
    [
        pytest.param(signal.SIGTERM, "ray", marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, "ray", marks=pytest.mark.exhaustive),
        pytest.param(signal.SIGTERM, "inline", marks=pytest.mark.exhaustive),
    ],
)
def test_a_signal_to_the_whole_process_group_saves(start, number, executor):
    driver = start(f"trainer.executor={executor}")
    os.killpg(driver.process.pid, number)
    driver.assert_ends(128 + number, PATIENCE_S)
    saved = Checkpoint.open(driver.folder)
    assert f"Step {saved.step} is saved in {saved.folder}" in driver.output
    assert saved.description["resumable"] and "Traceback" not in driver.output
    assert "crash" not in driver.output.partition("Run folder")[2]


@pytest.mark.exhaustive
def test_a_second_signal_exits_at_once(start):
    driver = start()
    driver.freeze_the_actor()
    driver.process.send_signal(signal.SIGINT)
    driver.wait_until(lambda: "A second one exits at once" in driver.output)
    time.sleep(1)
    driver.process.send_signal(signal.SIGINT)
    driver.assert_ends(130, within_s=15)
    assert not list(driver.folder.glob("global_step_*"))


@pytest.mark.exhaustive
def test_a_frozen_worker_does_not_outlive_a_killed_driver(start):
    driver = start()
    driver.freeze_the_actor()
    driver.process.kill()
    driver.assert_ends(-signal.SIGKILL, within_s=15)


@pytest.mark.exhaustive
def test_workers_do_not_go_on_unwatched(start):
    driver = start()
    family = psutil.Process(driver.process.pid).children(recursive=True)
    (watcher,) = (process for process in family if "NodeWatcher" in " ".join(process.cmdline()))
    watcher.kill()
    driver.assert_ends(1, within_s=60)
    assert "A node's watcher died too" in driver.output


@pytest.mark.slow
def test_a_joined_cluster_is_not_left_with_the_frozen_worker_of_a_killed_driver(cluster, start):
    address, environment, keeper = cluster
    driver = start(address, environment=environment)
    driver.freeze_the_actor()
    driver.process.kill()
    driver.assert_ends(-signal.SIGKILL, within_s=15)
    assert keeper.poll() is None


@pytest.mark.exhaustive
def test_a_frozen_rank_on_another_node_is_named_and_replaced(cluster, start):
    address, environment, _ = cluster
    limits = ("trainer.phase_timeout_s=15", "trainer.max_restarts=1", "trainer.save_freq=1")
    driver = start(address, "trainer.nnodes=2", "trainer.max_actor_ckpt_to_keep=1", *limits, environment=environment)
    (frozen,) = (own for own in driver.workers if (own["role"], own["rank"]) == ("actor", 1))
    os.kill(frozen["pid"], signal.SIGSTOP)
    driver.wait_until(lambda: "\nstep " in driver.output.partition("Restart 1 of 1")[2])
    assert "actor rank 1 is frozen" in driver.output and "actor rank 0" not in driver.output
    assert_all_ended(driver.workers)
    driver.process.terminate()
    driver.assert_ends(143, PATIENCE_S)
    assert_all_ended(workers_of(driver.folder))
