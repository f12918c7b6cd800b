import psutil
import pytest

from tests.support.faults import HurriedClock, fault
from tests.support.ranks import FORKS
from tests.support.runs import RANKS, Run
from trainer.watchdog.monitor import Watchdog

THREE_STEPS = {RANKS: 2, "trainer.total_training_steps": 3, "trainer.save_freq": 1, "data.train_batch_size": 2}
_UNDISTURBED = {}


@pytest.fixture
def undisturbed(train):
    def run(changes=None):
        if str(changes) not in _UNDISTURBED:
            _UNDISTURBED[str(changes)] = train({**THREE_STEPS, **(changes or {})})
        return _UNDISTURBED[str(changes)]

    return run


@pytest.fixture
def disturbed(train, tmp_path, capsys, monkeypatch):
    """A run of three steps on two ranks with a fault, and what it wrote to standard error."""

    warming = FORKS.Process()  # The server's imports must not count against a short limit on start-up.
    warming.start()
    warming.join()

    def children():
        """But for the server that ranks are forked from."""
        own = psutil.Process().children(recursive=True)
        own = [child for child in own if child.status() != psutil.STATUS_ZOMBIE]
        return {child for child in own if child.ppid() != psutil.Process().pid or "-c" not in child.cmdline()}

    def run(role, accident, phase, changes=None, status=1, times=1):
        folder, before = tmp_path / "disturbed", children()
        capsys.readouterr()
        settings = {**THREE_STEPS, **fault(folder, role, accident, phase, times), **(changes or {})}
        monkeypatch.setattr(Watchdog, "clock", HurriedClock(folder))
        result = train(settings, status, into=Run(folder))
        assert psutil.wait_procs(children() - before, timeout=10)[1] == []
        return result, capsys.readouterr().err

    return run
