"""The GPU check's runner, on stages that pass, fail, crash and hang in real processes."""

import functools
import json
import sys
import time

import psutil
import pytest

from scripts.gpu_check import runner as runner_module
from scripts.gpu_check.runner import Runner, Stage

# A stage's process finds its work by name, and pytest's name for this module cannot be imported.
STAGES = """
import ctypes, faulthandler, os, subprocess, time
from scripts.gpu_check.runner import Skip

def work(kind, folder):
    yield {"before": 1 / 3}
    print("Some output.")
    if kind == "raises":
        raise ValueError("wrong result")
    if kind == "skips":
        raise Skip("It needs 2 GPUs.")
    if kind == "crashes":
        ctypes.string_at(0)
    if kind == "exits":
        os._exit(0)
    if kind.startswith("hangs"):
        (folder / f"{kind}.pid").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        if kind == "hangs_for_good":
            faulthandler.cancel_dump_traceback_later()
        time.sleep(600)
    if kind.startswith("meets"):
        (folder / kind).touch()
        while len(list(folder.glob("meets*"))) < 2:
            time.sleep(0.01)
    yield {"after": float("nan"), "earlier_results": len((folder / "out/results.jsonl").read_text().splitlines())}
"""


@pytest.fixture
def stage(tmp_path, monkeypatch):
    (tmp_path / "made_up_stages.py").write_text(STAGES)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "made_up_stages", raising=False)
    from made_up_stages import work

    return lambda kind, limit_s=60, **options: Stage(kind, functools.partial(work, kind, tmp_path), limit_s, **options)


def run(folder, stages, at_once=1, on_result=lambda result: None):
    Runner(folder / "out", folder, on_result).run(stages, "spawn", at_once)
    return results_in(folder)


def results_in(folder):
    lines = (folder / "out/results.jsonl").read_text().splitlines()
    return {result["stage"]: result for result in map(json.loads, lines)}


def has_ended(pid_file):
    try:
        process = psutil.Process(int(pid_file.read_text()))
        deadline = time.monotonic() + 10
        while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(0.01)
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_stage_that_fails_or_crashes_loses_nothing_else(tmp_path, stage):
    results = run(tmp_path, list(map(stage, ("raises", "crashes", "exits", "skips", "passes"))))
    assert {name: (result["status"], result["reason"]) for name, result in results.items()} == {
        "raises": ("failed", "ValueError: wrong result"),
        "crashes": ("failed", "Its process was killed by signal 11 (Segmentation fault)."),
        "exits": ("failed", "Its process exited with status 0 before the stage ended."),
        "skips": ("skipped", "It needs 2 GPUs."),
        "passes": ("passed", ""),
    }
    assert results["crashes"]["figures"] == {"before": 0.3333}
    assert results["passes"]["figures"] == {"before": 0.3333, "after": "nan", "earlier_results": 4}
    log = (tmp_path / "out/logs/raises.log").read_text()
    assert "Some output." in log and "Traceback" in log


@pytest.mark.slow
def test_a_stage_that_hangs_is_stopped_with_its_children(tmp_path, stage, monkeypatch):
    monkeypatch.setattr(runner_module, "GRACE_S", 3)
    hanging = [stage(kind, limit_s=1, alone=False) for kind in ("hangs", "hangs_for_good")]
    results = run(tmp_path, [*hanging, stage("passes")], at_once=3)
    for name in ("hangs", "hangs_for_good"):
        assert results[name]["status"] == "failed" and "its limit of 1 s" in results[name]["reason"]
        assert results[name]["figures"] == {"before": 0.3333}
        assert has_ended(tmp_path / f"{name}.pid")
    assert "in work" in (tmp_path / "out/logs/hangs.log").read_text()
    assert results["passes"]["figures"]["earlier_results"] == 2  # It waited to be alone.


def test_stages_that_need_not_be_alone_run_together(tmp_path, stage):
    results = run(tmp_path, [stage(kind, limit_s=20, alone=False) for kind in ("meets_1", "meets_2")], at_once=2)
    assert [result["status"] for result in results.values()] == ["passed"] * 2


def test_a_stage_whose_package_is_missing_is_skipped_by_name(tmp_path, stage):
    (result,) = run(tmp_path, [stage("raises", packages=("json", "no_such_package"))]).values()
    assert (result["status"], result["reason"]) == ("skipped", "Not installed: no_such_package.")


def test_an_interruption_ends_and_records_the_running_stage(tmp_path, stage):
    def interrupt(result):
        if result.stage == "passes":
            while not (tmp_path / "hangs.pid").exists() or not (tmp_path / "hangs.pid").read_text():
                time.sleep(0.01)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, [stage("hangs", alone=False), stage("passes", alone=False)], 2, interrupt)
    assert results_in(tmp_path)["hangs"]["reason"] == "The check was interrupted."
    assert has_ended(tmp_path / "hangs.pid")
