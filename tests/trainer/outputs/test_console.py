"""What a run shows while it goes on: the steps' lines, the progress bars, and the dumps of its rewards."""

import io
import re
import threading
import time
from statistics import fmean
from types import SimpleNamespace

import pytest
from tqdm import tqdm

from tests.support.runs import ACTOR, read_lines
from tests.support.samples import record, write_records
from trainer.metrics import step
from trainer.outputs import progress
from trainer.roles.data_loader import BatchFuture
from trainer.watchdog.monitor import Watchdog

REWARDS = """
from tests.support.scores import compute_score

def accuracy(solution_str, **_):
    return {"score": 0.25, "acc": 0.25}

def style(solution_str, data_source, **_):
    return 0.5 if data_source == "tied" else compute_score(solution_str)
"""


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def two_rewards(tmp_path):
    (tmp_path / "mine.py").write_text(REWARDS)
    rows = [record(f"Question {number}", source="varied" if number else "tied") for number in range(4)]
    file = write_records(tmp_path / "rows.parquet", rows)
    return {
        "data.train_files": file,
        "data.val_files": f"quiz={file}",
        "reward.custom_reward_function.path": None,
        "reward.functions": f"[{tmp_path}/mine.py:accuracy,{tmp_path}/mine.py:style]",
        "reward.weights": "[1,2]",
        "trainer.validation_data_dir": tmp_path / "val",
    }


def test_lines_dumps_and_samples_have_each_component_and_a_log_has_no_bar(train, two_rewards, tmp_path, capsys):
    run = train({**two_rewards, "trainer.total_training_steps": 2})
    (out, err), (before, first, last), lines = capsys.readouterr(), run.metrics, run.rollouts()
    for line in lines + read_lines(tmp_path / "val/0.jsonl"):
        assert line["score"] == line["rewards"]["accuracy"] + 2 * line["rewards"]["style"]
        assert (line["reward_details"], line["reasoning"]) == ({"acc": 0.25}, {})
    style = fmean(line["rewards"]["style"] for line in lines)
    assert f"reward {0.25 + 2 * style:.3f} (acc 0.250, accuracy 0.250, style {style:.3f}) | tied 25% |" in out
    for validated in (before, last):
        means = [f"{name} {validated[f'val-aux/quiz/{name}/mean@1']:.3f}" for name in ("accuracy", "style", "reward")]
        assert f"val quiz/acc/mean@1 0.250 ({', '.join(means)})" in out
    assert re.findall(r"step (\d)/2.* ETA (\S+)", out) == [("1", tqdm.format_interval(first["timing_s/step"]))]
    assert "\r" not in out + err
    response = read_lines(run.folder / "samples/1.jsonl")[0]["responses"][0]
    assert response["score"] == 0.25 + 2 * response["components"]["style"]


def test_a_terminal_shows_the_phase_the_updates_and_the_validated_rows(train, two_rewards, monkeypatch):
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    train({**two_rewards, f"{ACTOR}.ppo_mini_batch_size": 2})
    for bar in (r"Training.* 0/1 .*Generation", r"Training.*Actor update", r"Updating.* 0/2 ", r"Validating.* 0/4 "):
        assert re.search(bar, terminal.getvalue())


def test_a_bar_is_redrawn_while_nothing_updates_it(monkeypatch):
    monkeypatch.setattr("sys.stderr", Terminal())
    monkeypatch.setattr(progress, "REDRAW_EVERY_S", 0.01)
    with progress.progress_bar("Waiting", 1, "step") as bar:
        bar.refresh = (redrawn := threading.Event()).set
        assert redrawn.wait(60)
    assert "progress bar" not in [thread.name for thread in threading.enumerate()]


def test_the_wait_for_data_is_a_phase_of_its_own(train, monkeypatch):
    """The timers' clock jumps by 1000 s whenever the driver waits for a batch's rows or prompts."""
    stages, waits, enter = [], [], Watchdog.enter

    def slowed(wait):
        return lambda future: waits.append(stages[-1]) or wait(future)

    for method in ("start_preprocessing", "result"):
        monkeypatch.setattr(BatchFuture, method, slowed(getattr(BatchFuture, method)))
    monkeypatch.setattr(step, "time", SimpleNamespace(perf_counter=lambda: time.perf_counter() + 1000 * len(waits)))
    monkeypatch.setattr(Watchdog, "enter", lambda self, *where: stages.append(where[0]) or enter(self, *where))
    run = train({"trainer.total_training_steps": 2, "data.train_batch_size": 2})
    assert set(waits) == {"data loading"}
    jumps = [sum(item[f"timing_s/{phase}"] // 1000 for item in run.metrics) for phase in ("data", "gen")]
    assert jumps == [len(waits), 0]
    assert "Waiting for data" in (run.folder / "report.html").read_text()
