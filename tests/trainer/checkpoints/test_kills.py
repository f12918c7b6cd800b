"""SIGKILL at each change to the disk around a save."""

import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.comparison import assert_same_run
from tests.support.ranks import FORKS
from tests.support.runs import Run, run_inline
from workers.cluster.loopback import bootstrap_home
from workers.cluster.rendezvous import Rendezvous
from workers.liveness import leftovers
from workers.liveness.heartbeat import heartbeat_folder

_WRITES = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate")
MARKER = "latest_checkpointed_iteration.txt"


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
        assert not list(killed.folder.glob(".*"))
        assert (killed.folder / MARKER).read_text() == "2" and (killed.folder / "report.html").exists()
    assert {("1",), ("2",)} <= survivors <= {("1",), ("1", "2"), ("2",)}


@pytest.mark.parametrize(("marker", "has_final"), [("1", False), (None, True)])
def test_the_next_run_finishes_what_a_kill_at_the_very_end_left(finished, run_again, marker, has_final):
    folder = finished.folder
    (folder / MARKER).write_text(marker) if marker else (folder / MARKER).unlink()
    (folder / "report.html").rename(folder / ".report.html.1.partial")
    (folder / ".unfinished-0").mkdir()
    if not has_final:
        shutil.rmtree(folder / "final")
    assert ("already ended" in run_again()) == has_final
    assert (folder / MARKER).read_text() == "2" and "<svg" in (folder / "report.html").read_text()
    assert not list(folder.glob(".*"))


def hold_temporary_files(run_folder, temporary_folder, pipe):
    """Makes the files as a run does, and waits to be killed."""
    tempfile.tempdir = str(temporary_folder)
    with leftovers.recording_run(run_folder), bootstrap_home() as home:
        session_id = leftovers.new_session_id()
        heartbeat_folder(session_id).mkdir()
        pipe.send([home, heartbeat_folder(session_id), Rendezvous("127.0.0.1", session_id).open(["127.0.0.1"]).file])
        pipe.recv()


@pytest.mark.slow
def test_the_next_run_removes_the_temporary_files_of_its_dead_predecessor_only(finished, run_again, tmp_path):
    def start(run_folder):
        ours, theirs = FORKS.Pipe()
        process = FORKS.Process(target=hold_temporary_files, args=(run_folder, tmp_path, theirs), daemon=True)
        process.start()
        theirs.close()
        return process, ours.recv(), ours

    def kill(process):
        process.kill()
        process.join()

    dead, alive, other = start(finished.folder), start(finished.folder), start(tmp_path / "other")
    kill(dead[0])
    kill(other[0])
    run_again()
    assert [list(map(Path.exists, files)) for _, files, _ in (dead, alive, other)] == [[False] * 3, *[[True] * 3] * 2]
    kill(alive[0])
    for folder in (finished.folder, tmp_path / "other"):
        with leftovers.recording_run(folder):
            pass
    for _, files, _ in (dead, alive, other):
        run_id = files[1].name.removeprefix("lookonce-watch-")[:16]
        assert not [*leftovers.memory_folder().glob(f"*{run_id}*"), *tmp_path.glob("lookonce-*")]
