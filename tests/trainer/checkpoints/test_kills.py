"""SIGKILL at each change to the disk around a save."""

import os
import shutil
import signal
import sys

import pytest

from tests.support.comparison import assert_same_run
from tests.support.ranks import FORKS
from tests.support.runs import Run, run_inline

_WRITES = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate")


def run_until_killed(folder, settings, fatal_write, count):
    """Python announces each operation on a file just before it happens. They count from the save's first."""

    def watch(event, arguments):
        is_write = event in _WRITES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        # Pruning names its files relative to their folder.
        if is_write and (str(arguments[0]).startswith(str(folder)) or event in ("os.remove", "os.rmdir")):
            count.value += count.value > 0 or ".unfinished" in str(arguments[0])
            if count.value == fatal_write:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    run_inline(folder, settings)


@pytest.mark.slow
@pytest.mark.parametrize("points", [6, pytest.param(20, marks=pytest.mark.exhaustive)])
def test_a_kill_anywhere_around_a_save_leaves_a_run_that_resumes(train, one_step, tmp_path, points):
    changes = {"trainer.save_freq": 1, "trainer.max_actor_ckpt_to_keep": 1, "data.train_batch_size": 1}
    changes["reward.timeout_s"] = None  # As `train` sets it. A resumed run must have the same.
    first = train(changes)
    changes["trainer.total_training_steps"] = 2
    unbroken = train(changes)

    def kill_at(write):
        folder, count = shutil.copytree(first.folder, tmp_path / f"killed{write}"), FORKS.RawValue("i")
        driver = FORKS.Process(target=run_until_killed, args=(folder, {**one_step, **changes}, write, count))
        driver.start()
        driver.join()
        assert driver.exitcode == (-signal.SIGKILL if write > 0 else 0)
        return Run(folder), count.value

    _, writes = kill_at(-1)
    assert writes >= points
    survivors = set()
    for point in range(points):
        killed, _ = kill_at(1 + point * (writes - 1) // (points - 1))
        survivors.add(tuple(sorted(path.name[-1] for path in killed.folder.glob("global_step_*"))))
        assert_same_run(train(changes, into=killed), unbroken)
        assert not list(killed.folder.glob(".unfinished*"))
    assert {("1",), ("2",)} <= survivors <= {("1",), ("1", "2"), ("2",)}
