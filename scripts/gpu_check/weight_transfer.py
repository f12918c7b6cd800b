"""Checks sending weights between two processes.

The receiver imports this module, so it must not import Transformers.
"""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import torch

from scripts.gpu_check.machine import Machine, expect
from scripts.gpu_check.runner import Figures
from workers.rollout.servers.ipc_bucket import BucketWriter, IpcBucket


def to_another_process(machine: Machine, _: str) -> Iterator[Figures]:
    """Sends weights to another process as a rank does to vLLM or SGLang, which on a GPU is by CUDA IPC."""
    device, writer = machine.device, BucketWriter()
    device.select(None)
    matrix = torch.randn(64, 48).to(device.kind, device.compute_dtype)
    bucket = {"transposed": matrix.T, "row": matrix[1]}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as receiver:
        received = receiver.submit(_read, writer.pack(bucket)).result()
    writer.release()
    expected = {name: (device.kind, tensor.tolist()) for name, tensor in bucket.items()}
    expect(received == expected, "The other process read other values, or read them on another device.")
    yield {"bytes": sum(tensor.nbytes for tensor in bucket.values())}


def _read(bucket: IpcBucket) -> dict[str, tuple[str, list[float]]]:
    return {name: (tensor.device.type, tensor.tolist()) for name, tensor in bucket.open().items()}
