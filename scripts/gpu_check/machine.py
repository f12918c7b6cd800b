"""The machine that a stage runs on: its GPU, or the CPU that stands in for one in a rehearsal."""

import contextlib
import importlib
import os
import platform
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TypeVar
from unittest import mock

import torch

from scripts.gpu_check.bundle import commit
from scripts.gpu_check.runner import Figures, Skip
from scripts.gpu_check.stages import PRELOADED
from tests.support.gpu_stand_ins import ListRecorder, flash_on_cpu, wide_products_on_cpu
from workers.device import Device, GraphCapturer, Tensors, count_devices, device_memory, gpu_problem

T = TypeVar("T")
GIB = 2**30
_PACKAGES = ("triton", "transformers", "torchvision", "peft", "trl", "ray", "vllm", "sglang", "megatron-core")
_STAND_INS = contextlib.ExitStack()


@dataclass(frozen=True)
class Machine:
    on_gpu: bool
    scratch: Path  # All stages share it, and it is removed after the last.

    @property
    def device(self) -> Device:
        return Device.of_kind("cuda" if self.on_gpu else "cpu", "bf16")

    @property
    def gpus(self) -> int:
        """In a rehearsal, two ranks on the CPU stand for several GPUs."""
        return count_devices("cuda") if self.on_gpu else 2

    def pick(self, on_gpu: T, in_rehearsal: T) -> T:
        return on_gpu if self.on_gpu else in_rehearsal

    def require_memory(self, gib: float) -> None:
        if self.on_gpu and (present := device_memory("cuda") / GIB) < gib:
            raise Skip(f"It needs a GPU with {gib:.0f} GiB, and this one has {present:.0f}.")

    def take_peak_gib(self) -> float | None:
        """The allocator's peak since the last call. A CPU has none."""
        return self.device.take_memory_peaks().get("max_memory_allocated_gb")


def expect(holds: object, otherwise: str) -> None:
    """Unlike `assert`, this also works under `python -O`."""
    if not holds:
        raise AssertionError(otherwise)


def use_stand_ins() -> None:
    """For the rest of this process, the CPU takes the GPU's paths for attention, logits and replayed decoding."""
    _STAND_INS.enter_context(flash_on_cpu())
    _STAND_INS.enter_context(mock.patch.object(Device, "has_flash", True))
    _STAND_INS.enter_context(wide_products_on_cpu())
    _STAND_INS.enter_context(mock.patch("workers.models.log_probs.has_fp32_matmul_output", lambda tensor: True))
    _STAND_INS.enter_context(mock.patch.object(Device, "graph_capturer", lambda *_: ListRecorder().record))


@contextlib.contextmanager
def timing_recordings() -> Iterator[list[float]]:
    """Collects the seconds that each graph takes to record, in the engines that are made meanwhile."""
    seconds: list[float] = []
    find_recorder = Device.graph_capturer

    def find_timed_recorder(device: Device, has_experts: bool) -> GraphCapturer | None:
        if not (record := find_recorder(device, has_experts)):
            return None

        def record_and_time(work: Callable[[], Tensors]) -> tuple[Callable[[], None], Tensors]:
            device.synchronize()
            start = time.perf_counter()
            recording = record(work)
            seconds.append(time.perf_counter() - start)
            return recording

        return record_and_time

    with mock.patch.object(Device, "graph_capturer", find_timed_recorder):
        yield seconds


def versions(machine: Machine, _: str) -> Iterator[Figures]:
    """Fails, with the cause, if there is no usable GPU or a package that the other stages need does not import."""
    yield {"commit": commit(), "python": platform.python_version(), "torch": torch.__version__}
    yield {name: version for name in _PACKAGES if (version := _version(name))}
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)  # With it, a GPU counts even if its driver is too old.
    if not machine.gpus:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        absent = "PyTorch finds no NVIDIA GPU" + ("." if hidden is None else f" with CUDA_VISIBLE_DEVICES={hidden!r}.")
        raise RuntimeError(f"{gpu_problem() or absent} To rehearse the check without a GPU, add --cpu.")
    device = machine.device
    device.select(None)
    yield {"device": device.describe(), "gpus": machine.pick(machine.gpus, 0), "cores": len(os.sched_getaffinity(0))}
    yield {"memory_gib": device_memory(device.kind) / GIB}
    for name in PRELOADED:
        importlib.import_module(name)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
