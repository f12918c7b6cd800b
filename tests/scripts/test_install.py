"""What scripts/train.sh installs, and that it stays installed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import extras
from tests.support.gpu_stand_ins import write_nvidia_smi

ROOT = Path(__file__).parents[2]
FOR_TESTS = "(source scripts/venv.sh; use_venv requirements-dev.txt)"
REWARD_MODEL = "reward_model.enable=true reward_model.model.path=org/model"


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        ("device=gpu", 0, "vllm"),
        ("device=gpu model=qwen3vl_235b", 0, "megatron vllm"),
        ("device=gpu recipe=geo3k_qwen3vl_2b", 0, "megatron sglang wandb"),
        ("device=gpu recipe=smoke", 0, ""),
        (f"device=gpu rollout=native {REWARD_MODEL} reward.functions=[judge]", 0, "vllm"),
        (f"device=gpu rollout=native {REWARD_MODEL}", 0, ""),
        ("device=gpu actor_rollout_ref.rollout.python=/opt/engine/python", 0, ""),
        ("device=cpu rollout=vllm", 0, ""),
        ("device=gpu --cfg job", 0, ""),
        ("device=gpu -m rollout=vllm,sglang", 2, ""),
        ("rolout=vllm", 2, ""),
    ],
)
def test_a_job_names_its_extras(capsys, arguments, status, expected):
    assert extras.main(arguments.split()) == status
    trains_on_gpu = not status and "device=gpu" in arguments and "--cfg" not in arguments
    assert capsys.readouterr().out.split() == ["fla"] * trains_on_gpu + expected.split()


@pytest.fixture
def clone(tmp_path):
    """Runs a command in a copy of the scripts, on a machine that looks as if it had a GPU."""
    write_nvidia_smi(tmp_path)
    environment = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": sys.executable}
    environment = {name: value for name, value in environment.items() if name != "PYTHONPATH"}
    shutil.copytree(ROOT, tmp_path / "clone", ignore=shutil.ignore_patterns(".*", "*.egg-info", "__pycache__"))

    def run(command):
        options = {"cwd": tmp_path / "clone", "env": environment, "capture_output": True, "text": True}
        return subprocess.run(["bash", "-c", command], **options)

    return run


@pytest.fixture
def calls_of(clone, tmp_path):
    """Runs a command in the clone, and returns its calls of pip and lookonce, which are only noted."""
    for venv in (".venv", ".venv/sglang"):
        (programs := tmp_path / "clone" / venv / "bin").mkdir(parents=True)
        (programs / "pip").touch(0o755)
        (programs / "python").write_text(
            f'#!/bin/sh\n[ "$1" = -P ] && echo $3 || echo {venv} "$@" >>{tmp_path}/calls\n'
        )
        (programs / "python").chmod(0o755)
        shutil.copy(programs / "python", programs / "lookonce")

    def run(command):
        assert "fail" not in clone(command).stderr
        return re.sub(rf"{tmp_path}/clone/?", "", (tmp_path / "calls").read_text()).splitlines()

    return run


def test_a_job_after_the_tests_installs_nothing_again(calls_of):
    assert calls_of(f"{FOR_TESTS}; scripts/train.sh") == [
        ".venv -m pip install -r requirements-dev.txt -r requirements.txt -e ",
        ".venv train",
    ]


def test_each_install_keeps_what_earlier_ones_asked_for(calls_of):
    assert calls_of(f"scripts/train.sh vllm; {FOR_TESTS}; scripts/train.sh vllm; scripts/train.sh sglang") == [
        ".venv -m pip install -r requirements.txt -e ",
        ".venv -m pip install -r requirements.txt -e [vllm]",
        ".venv train vllm",
        ".venv -m pip install -r requirements-dev.txt -r requirements.txt -e [vllm]",
        ".venv train vllm",
        ".venv/sglang -m pip install -e [sglang]",
        ".venv/sglang train sglang",
    ]


@pytest.mark.exhaustive
def test_vllm_is_really_installed_and_the_tests_leave_it_whole(clone):
    """It downloads about 10 GB."""
    assert clone("scripts/install.sh model=qwen3vl_2b").returncode == 0
    check = ".venv/bin/pip check && .venv/bin/pip show vllm"
    assert clone(check).returncode == 0
    assert clone(f"source scripts/venv.sh; use_venv requirements-dev.txt && {check}").returncode == 0


@pytest.mark.slow
@pytest.mark.backend("vllm")
def test_the_pins_are_ones_that_vllm_accepts():
    from importlib import metadata

    from packaging.requirements import Requirement

    lines = [line for file in ROOT.glob("requirements*.txt") for line in file.read_text().splitlines()]
    pins = dict(line.split("==") for line in lines if "==" in line)
    shared = [own for own in map(Requirement, metadata.requires("vllm")) if own.name in pins and not own.marker]
    assert {"torch", "torchvision", "transformers"} <= {own.name for own in shared}
    assert [str(own) for own in shared if pins[own.name] not in own.specifier] == []
