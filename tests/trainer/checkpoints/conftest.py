import shutil

import pytest

from tests.support.runs import Run, run_inline

TWO_SAVES = {"trainer.save_freq": 1, "trainer.total_training_steps": 2, "data.train_batch_size": 1}


@pytest.fixture(scope="session")
def unbroken(one_step, tmp_path_factory):
    """A finished run with two checkpoints, which no test changes."""
    run = run_inline(tmp_path_factory.mktemp("unbroken"), {**one_step, **TWO_SAVES, "reward.timeout_s": None})
    assert run.status == 0
    return run


@pytest.fixture
def finished(unbroken, tmp_path):
    return Run(shutil.copytree(unbroken.folder, tmp_path / "finished"))


@pytest.fixture
def run_again(train, finished, capsys):
    """Runs the command of `finished` again, with changes, and returns what it printed."""

    def run(changes=None, status=0):
        capsys.readouterr()
        train({**TWO_SAVES, **(changes or {})}, status=status, into=finished)
        return "".join(capsys.readouterr())

    return run
