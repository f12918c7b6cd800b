import os
import pickle
import subprocess
import sys

import pytest
import torch

from workers.device import count_devices, has_fp32_matmul_output
from workers.rollout.servers.ipc_bucket import BucketWriter

SENDER = """
import pickle, subprocess, sys, torch
from workers.device import Device
from workers.rollout.servers.ipc_bucket import BucketWriter

RECEIVER = '''
import pickle, sys
parcel = pickle.load(sys.stdin.buffer)
pickle.dump({name: (view.device.type, view.tolist()) for name, view in parcel.open().items()}, sys.stdout.buffer)
'''
Device.of_kind(sys.argv[1], None).select(None)
packer = BucketWriter()
matrix = torch.arange(6, dtype=torch.bfloat16, device=sys.argv[1]).view(2, 3)
parcel = packer.pack({"turned": matrix.T, "row": matrix[1]})
subprocess.run([sys.executable, "-c", RECEIVER], input=pickle.dumps(parcel), check=True)
packer.release()
"""


@pytest.mark.slow
@pytest.mark.parametrize("expandable", [False, True])
@pytest.mark.parametrize("kind", ["cpu", "cuda", "npu"])
def test_another_process_sees_the_tensors(kind, expandable):
    if not count_devices(kind) or (expandable and kind != "cuda"):
        pytest.skip(f"needs a {kind} device that has this allocator")
    environment = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"}
    result = subprocess.run([sys.executable, "-c", SENDER, kind], env=environment, stdout=subprocess.PIPE, check=True)
    place = "cuda" if kind == "cuda" else "cpu"
    assert pickle.loads(result.stdout) == {"turned": (place, [[0, 3], [1, 4], [2, 5]]), "row": (place, [3, 4, 5])}


def test_an_npu_that_poses_as_cuda_sends_through_host_memory(monkeypatch):
    """MindSpeed makes `is_cuda` true of an NPU's tensors."""
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    packer, matrix = BucketWriter(), torch.eye(2, dtype=torch.bfloat16)
    assert packer.pack({"matrix": matrix}).open()["matrix"].equal(matrix)
    assert not has_fp32_matmul_output(matrix)
    packer.release()
