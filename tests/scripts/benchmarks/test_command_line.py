"""Checks that the benchmarks' entry points start, and pass their options on. Nothing is measured."""

import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import benchmark

ROOT = Path(__file__).parents[3]


@pytest.mark.slow
def test_it_runs_as_a_file_from_another_folder(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [sys.executable, ROOT / "scripts/benchmark.py", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
    assert result.returncode == 0, result.stderr
    assert "--driver" in result.stdout


@pytest.mark.parametrize("module", ["benchmark_async", "benchmark_memory"])
def test_the_released_modules_have_their_main(module):
    assert callable(pkgutil.resolve_name(f"scripts.{module}:main"))


def test_compile_is_accepted_and_says_that_it_has_no_effect(monkeypatch, capsys):
    calls = []
    monkeypatch.setattr(benchmark.peers, "compare", lambda *arguments, **options: calls.append((arguments, options)))
    for extra in ([], ["--compile"]):
        monkeypatch.setattr("sys.argv", ["benchmark.py", "--shape", "long-answer", "--steps", "2", *extra])
        benchmark.main()
        assert ("--compile has no effect" in capsys.readouterr().err) == bool(extra)
    assert calls == [((["long-answer"], 2, 1), {"on_gpu": False, "memory": False, "swift_python": None})] * 2
