"""`scripts/gpu_check.sh` as a user runs it, and its comparisons against faults that are planted in the product."""

import os
import pkgutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from scripts.gpu_check import bundle, training
from scripts.gpu_check.__main__ import main
from scripts.gpu_check.machine import Machine
from scripts.gpu_check.stages import all_stages
from tests.support.runs import read_lines
from workers.training.fsdp.optimizer import Optimizer

ROOT = Path(__file__).parents[2]
NAMES = [stage.name for stage in all_stages(False, Path())]


def check(folder, *arguments, root=ROOT, **environment):
    words = [root / "scripts/gpu_check.sh", "--out", "out", *arguments]
    process = subprocess.run(words, capture_output=True, text=True, cwd=folder, env=os.environ | environment)
    return process, {result["stage"]: result for result in read_lines(folder / "out/results.jsonl")}


def test_the_list_has_the_chosen_stages_and_their_limits(capsys):
    assert main(["--list", "--stages", "plan_*", "flash", "--limit-factor", "2"]) == 0
    assert " ".join(capsys.readouterr().out.split()) == "versions 480 s flash 240 s plan_8b 240 s plan_30b 300 s"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpu"], "unrecognized arguments: --gpu"),
        (["--stages", "flsh"], "no stage matches 'flsh'. The stages are versions, "),
        (["--limit-factor", "0"], "must be above 0"),
        (["--out", __file__], "cannot write to --out"),
        (["--pack", f"{__file__}/bundle.tar.gz"], "name a file in a folder that exists"),
    ],
)
def test_a_bad_argument_is_named(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err


def test_every_stage_has_its_function_and_is_documented():
    page, variants = (ROOT / "docs/gpu-check.md").read_text(), training.variants(gpus=2)
    functions = {stage.name: stage.work.args[0] for stage in all_stages(False, Path())}
    assert all(callable(pkgutil.resolve_name(f"scripts.gpu_check.{function}")) for function in functions.values())
    assert {name for name, function in functions.items() if function.startswith("training:")} == variants.keys()
    assert [name for name in NAMES if f"`{name}`" not in page] == []


@pytest.mark.slow
def test_without_a_gpu_it_fails_and_runs_nothing_on_the_cpu(tmp_path):
    process, results = check(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert process.returncode == 1 and "PyTorch finds no NVIDIA GPU" in process.stdout
    assert [result["status"] for result in results.values()] == ["failed"] + ["skipped"] * (len(NAMES) - 1)


@pytest.mark.slow
def test_a_stage_of_each_kind_passes_without_pyarrow_or_ray(tmp_path):
    for package in ("pyarrow", "datasets", "ray"):
        (tmp_path / f"{package}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    chosen = ["ceilings", "compiled", "flash", "graphs_dense", "attention", "update_image_heavy", "update_defaults"]
    chosen += ["decode", "plan_30b"]
    process, results = check(tmp_path, "--cpu", "--stages", *chosen, PYTHONPATH=str(tmp_path))
    assert process.returncode == 0, process.stdout
    assert [name for name, result in results.items() if result["status"] == "passed"] == ["versions", *chosen]
    assert results["decode"]["figures"]["graph_8_recordings"] > 0


def zeroing_the_towers_gradient(monkeypatch):
    clip = Optimizer.clip_gradients

    def zero_and_clip(optimizer, *arguments):
        for name, weight in optimizer.trained.items():
            if ".blocks." in name:
                weight.grad.zero_()
        return clip(optimizer, *arguments)

    monkeypatch.setattr(Optimizer, "clip_gradients", zero_and_clip)


def losing_the_second_moments(monkeypatch):
    step = Optimizer.step

    def forget_and_step(optimizer, *arguments):
        for state in optimizer.adamw.state.values():
            state["exp_avg_sq"].zero_()
        step(optimizer, *arguments)

    monkeypatch.setattr(Optimizer, "step", forget_and_step)


@pytest.mark.parametrize(
    ("plant", "named"),
    [
        pytest.param(zeroing_the_towers_gradient, "tower_gradient_error", marks=pytest.mark.slow),
        pytest.param(losing_the_second_moments, "adamw_error", marks=pytest.mark.exhaustive),
    ],
)
def test_a_fault_in_training_fails_its_stage_and_is_named(tmp_path, monkeypatch, plant, named):
    plant(monkeypatch)
    figures = {}
    with pytest.raises(AssertionError, match=f"differs from the oracle: {named} is"):
        for measured in training.against_oracle(Machine(False, tmp_path), "tiny_qwen3vl"):
            figures |= measured
    assert figures["engine_log_prob_error"] < 0.05


@pytest.fixture
def unpacked(tmp_path):
    """Packing needs the package index."""
    file = tmp_path / "bundle.tar.gz"
    assert main(["--pack", str(file)]) == 0 and file.stat().st_size < 50e6
    with tarfile.open(file) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / bundle.FOLDER


@pytest.mark.slow
def test_the_bundle_is_small_carries_its_packages_and_installs_nothing(unpacked):
    packages = {path.name for path in (unpacked / "bundled_packages").iterdir()}
    assert {"hydra", "antlr4", "PIL", "psutil", "torchvision", "megatron", "trl"} <= packages
    assert not {"torch", "transformers", "pyarrow"} & packages and not list(unpacked.glob("*/torchvision/*.so"))
    words, environment = [unpacked / "scripts/gpu_check.sh", "--list"], os.environ | {"PYTHON": sys.executable}
    listed = subprocess.run(words, capture_output=True, text=True, cwd=unpacked.parent, env=environment, check=True)
    assert listed.stdout.split()[::3] == NAMES and not (unpacked / ".venv").exists()


@pytest.mark.exhaustive
def test_the_whole_rehearsal_passes_from_the_bundle(tmp_path, unpacked):
    process, results = check(tmp_path, "--cpu", root=unpacked, PYTHON=sys.executable)
    assert process.returncode == 0, process.stdout
    assert results.keys() == set(NAMES)
    skipped = {name for name, result in results.items() if result["status"] == "skipped"}
    assert skipped <= {"delta_net", "vllm", "vllm_tp2", "sglang"}  # The bundle lacks their packages.
