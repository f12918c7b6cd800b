"""A machine whose GPU PyTorch cannot use."""

import os

import pytest
import torch

from tests.support.gpu_stand_ins import write_nvidia_smi
from trainer.cli.compose import compose_runs
from workers.device import gpu_problem

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU that works")


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    return lambda *answer: write_nvidia_smi(tmp_path, *answer)


@pytest.mark.parametrize("device", ["auto", "gpu"])
def test_an_old_driver_is_named_and_gives_no_run_on_the_cpu(nvidia_smi, refused, device):
    nvidia_smi("NVIDIA A100-SXM4-80GB, 535.183.01")
    message = refused({"device": device, "rollout": "native"})
    assert "(NVIDIA A100-SXM4-80GB): it was built for CUDA 13.0, which needs driver 580 or later" in message
    assert "the driver is 535.183.01" in message and "device=cpu" in message


@pytest.mark.parametrize(
    ("answer", "status", "cuda", "expected"),
    [
        ("NVIDIA H100, 580.95.05", 0, None, "built without CUDA"),
        ("NVIDIA H100, 580.95.05", 0, "13.0", "started with --gpus"),
        ("NVIDIA H100, 535.183.01", 0, "12.8", "started with --gpus"),
        ("Failed to initialize NVML: Driver/library version mismatch", 18, "13.0", "version mismatch"),
    ],
)
def test_other_causes(nvidia_smi, monkeypatch, answer, status, cuda, expected):
    nvidia_smi(answer, status)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert expected in gpu_problem()


def test_a_login_node_and_a_gpu_that_was_hidden_on_purpose_mean_the_cpu(nvidia_smi, monkeypatch):
    nvidia_smi("NVIDIA-SMI has failed because it could not communicate with the NVIDIA driver.", 9)
    assert compose_runs([])[0].trainer.device == "cpu"
    nvidia_smi("NVIDIA H100, 535.183.01")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert compose_runs([])[0].trainer.device == "cpu"
