"""Runs the GPU benchmark's code at a size that a CPU can handle. No time is checked."""

import subprocess
import sys
from pathlib import Path

import pytest

WITHOUT_THE_REST = """
import sys, pathlib, dataclasses
for name in ("ray", "datasets", "pyarrow", "peft", "trl"):
    sys.modules[name] = None
from scripts.benchmarks import stock

for number, (name, architecture) in enumerate(stock.GPU_MODELS.items()):
    vision = {**architecture.vision, "depth": 2, "hidden_size": 128, "deepstack_visual_indexes": [0]}
    small = dataclasses.replace(architecture, layers=2, hidden=64, width=32, vocabulary=384, vision=vision)
    case = stock.Case(pathlib.Path(sys.argv[1], str(number)), stock.Workload(64, 3, 5, number == 0), 2, 1)
    stock.write_architecture(case.model, small, case.device)
    ours, theirs = stock.compare(name, case)
    assert abs(ours.grad_norm / theirs.grad_norm - 1) < 1e-4 and ours.flops > 0
"""


@pytest.mark.slow
def test_both_sides_take_the_same_gradient_without_ray_or_datasets(tmp_path):
    words = [sys.executable, "-c", WITHOUT_THE_REST, tmp_path]
    result = subprocess.run(words, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Speed-up") == 2
