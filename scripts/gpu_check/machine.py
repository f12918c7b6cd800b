"""Describes the machine that a stage runs on: its GPU, or the CPU in a rehearsal (`--cpu`)."""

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
from tests.support.gpu_stand_ins import compiled_on_cpu, flash_on_cpu, graphs_on_cpu, wide_products_on_cpu
from workers.device import Device, GraphCapturer, Tensors, count_devices, device_memory, gpu_problem

T = TypeVar("T")
GIB = 2**30
_PACKAGES = ("triton", "transformers", "torchvision", "peft", "trl", "ray", "vllm", "sglang", "megatron-core")
_CPU_SHIMS = contextlib.ExitStack()


@dataclass(frozen=True)
class Machine:
    on_gpu: bool
    scratch: Path  # All stages share it, and it is removed after the last.

    @property
    def device(self) -> Device:
        return Device.of_kind("cuda" if self.on_gpu else "cpu", "bf16")

    @property
    def gpus(self) -> int:
        """The number of GPUs. A rehearsal counts 2, and runs two CPU ranks in their place."""
        return count_devices("cuda") if self.on_gpu else 2

    def pick(self, on_gpu: T, in_rehearsal: T) -> T:
        return on_gpu if self.on_gpu else in_rehearsal

    def require_memory(self, gib: float) -> None:
        """Skips the stage if the GPU has less memory than `gib`."""
        if self.on_gpu and (present := device_memory("cuda") / GIB) < gib:
            raise Skip(f"It needs a GPU with {gib:.0f} GiB, and this one has {present:.0f}.")

    def take_peak_gib(self) -> float | None:
        """Returns the allocator's peak since the last call, or None on a CPU."""
        return self.device.take_memory_peaks().get("max_memory_allocated_gb")


def expect(holds: object, otherwise: str) -> None:
    """Raises `AssertionError` with the message unless the condition holds.

    Unlike `assert`, it works under `python -O`.
    """
    if not holds:
        raise AssertionError(otherwise)


def use_cpu_shims() -> None:
    """Makes the CPU take the GPU's paths for attention, layers, logits and CUDA graphs, in this process."""
    _CPU_SHIMS.enter_context(flash_on_cpu())
    _CPU_SHIMS.enter_context(mock.patch.object(Device, "has_flash", True))
    _CPU_SHIMS.enter_context(wide_products_on_cpu())
    _CPU_SHIMS.enter_context(compiled_on_cpu())
    _CPU_SHIMS.enter_context(mock.patch("workers.models.log_probs.has_fp32_matmul_output", lambda tensor: True))
    _CPU_SHIMS.enter_context(graphs_on_cpu())


@contextlib.contextmanager
def timing_graph_captures() -> Iterator[list[float]]:
    """Collects the seconds that each CUDA graph takes to capture, in engines that are created inside the block."""
    seconds: list[float] = []
    find_capturer = Device.graph_capturer

    def find_timed_capturer(device: Device) -> GraphCapturer:
        capture = find_capturer(device)

        def capture_and_time(work: Callable[[], Tensors]) -> tuple[Callable[[], None], Tensors]:
            device.synchronize()
            start = time.perf_counter()
            graph = capture(work)
            seconds.append(time.perf_counter() - start)
            return graph

        return capture_and_time

    with mock.patch.object(Device, "graph_capturer", find_timed_capturer):
        yield seconds


def versions(machine: Machine, _: str) -> Iterator[Figures]:
    """Reports the versions and the device.

    Fails, with the cause, if there is no usable GPU or a package that the other stages need does not import.
    """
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
