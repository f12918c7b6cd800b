"""Detects the device, and wraps the common operations that differ between cpu, cuda and npu."""

import gc
import importlib.util
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from conf.layout_schema import DTYPES
from workers.allocator import set_cuda_defaults
from workers.nvidia import unusable_gpu

Tensors = tuple[torch.Tensor, ...]
# Captures a function's kernels. Returns a function that replays them, and the output tensors that each replay fills.
GraphCapturer = Callable[[Callable[[], Tensors]], tuple[Callable[[], None], Tensors]]


@dataclass(frozen=True)
class Hardware:
    """The constants that differ between kinds of device."""

    label: str  # The name in messages, which is also the name of Ray's resource.
    # The `torch.distributed` backends. Every kind includes Gloo, for offloaded tensors and for Python objects.
    collectives: str
    visible_variable: str = ""  # The environment variable that lists the visible devices.
    environment: dict[str, str] = field(default_factory=dict)
    widest_float: torch.dtype = torch.float64


HARDWARE = {
    "cpu": Hardware("CPU", "gloo"),
    "cuda": Hardware("GPU", "cpu:gloo,cuda:nccl", "CUDA_VISIBLE_DEVICES"),
    "npu": Hardware(
        "NPU",
        "cpu:gloo,npu:hccl",
        "ASCEND_RT_VISIBLE_DEVICES",
        {
            "HCCL_CONNECT_TIMEOUT": "1500",
            "HCCL_HOST_SOCKET_PORT_RANGE": "60000-60050",
            "HCCL_NPU_SOCKET_PORT_RANGE": "61000-61050",
            "RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": "1",
        },
        torch.float32,
    ),
}


def count_devices(kind: str) -> int:
    """Returns the number of devices of this kind that this process can use."""
    if kind == "npu" and not importlib.util.find_spec("torch_npu"):
        return 0
    return _device_module(kind).device_count() if _device_module(kind).is_available() else 0


def device_memory(kind: str) -> int:
    """Returns the total bytes of this process's first accelerator, or of the machine's RAM for `cpu`."""
    if kind == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return _device_module(kind).get_device_properties(0).total_memory


def gpu_problem() -> str | None:
    """Returns why PyTorch cannot use this machine's NVIDIA GPU. None if it can, or if the GPU is absent or hidden."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return None if is_hidden or count_devices("cuda") else unusable_gpu()


def detect_device() -> str:
    """Returns this machine's kind of device, preferring npu, then cuda, then cpu.

    An unusable GPU still counts as cuda, so that its job is refused with the cause, and not run on the CPU.
    """
    return next(filter(count_devices, ("npu", "cuda")), None) or ("cuda" if gpu_problem() else "cpu")


def worker_environment(kind: str, defaults: dict[str, str]) -> dict[str, str]:
    """Returns the environment variables that a rank needs before it starts. A value that the user exported wins."""
    return {name: os.environ.get(name, value) for name, value in (HARDWARE[kind].environment | defaults).items()}


def dtype_named(name: str) -> torch.dtype:
    return getattr(torch, DTYPES[name])


def has_fp32_matmul_output(tensor: torch.Tensor) -> bool:
    """Returns whether a matmul of tensors like this one can give fp32 output directly from 16-bit inputs.

    That holds on CUDA, from Ampere on.
    """
    # `is_cuda` would not do, since MindSpeed makes it true on an NPU.
    return tensor.itemsize == 2 and tensor.device.type == "cuda" and torch.cuda.get_device_capability()[0] >= 8


def upload_into(target: torch.Tensor, values: np.ndarray) -> None:
    """Overwrites the first `len(values)` entries of a tensor. On a GPU the host does not wait for the copy."""
    source, is_gpu = torch.from_numpy(values).to(target.dtype), target.device.type == "cuda"
    target[: len(source)].copy_(source.pin_memory() if is_gpu else source, non_blocking=is_gpu)


def _device_module(kind: str) -> Any:
    if kind == "npu":
        importlib.import_module("torch_npu")  # It adds `torch.npu` and the HCCL backend.
    return getattr(torch, kind)


@dataclass(frozen=True)
class Device:
    """A kind of device and the dtype to compute in, with the operations that depend on them."""

    kind: str
    compute_dtype: torch.dtype
    allows_compile: bool = True

    @classmethod
    def of_kind(cls, kind: str, dtype: str | None, allows_compile: bool = True) -> "Device":
        """Returns the device of this kind. `dtype` defaults to fp32 on a CPU, and to bf16 elsewhere."""
        return cls(kind, dtype_named(dtype or ("fp32" if kind == "cpu" else "bf16")), allows_compile)

    @property
    def compiles(self) -> bool:
        """Whether rotations, activations and log-probs go through `torch.compile`."""
        return self.kind == "cuda" and self.allows_compile

    @property
    def has_flash(self) -> bool:
        """Whether flash attention can run on this device. Only a rank may ask, since the check initialises CUDA."""
        is_half = self.compute_dtype != torch.float32
        return self.kind == "cuda" and is_half and torch.cuda.get_device_capability()[0] >= 8

    @property
    def has_grouped_mm(self) -> bool:
        """Whether experts should use PyTorch's `grouped_mm`. torch_npu has no kernel for it."""
        return self.kind != "npu"

    def can_capture_graphs(self, has_experts: bool) -> bool:
        """Returns whether a model's pass can be captured as a CUDA graph on this device.

        Experts prevent capture, except in bf16 on Hopper and Blackwell: elsewhere their grouped matmul reads its sizes
        on the host.
        """
        if self.kind != "cuda":
            return False
        stays_on_device = self.compute_dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] in (9, 10)
        return stays_on_device or not has_experts

    def graph_capturer(self) -> GraphCapturer:
        """Returns a function that captures CUDA graphs, which share their working memory.

        Drop its graphs all at once: destroying one frees the cuBLAS workspace that all of them use.
        """
        pool = torch.cuda.graph_pool_handle()

        def capture(work: Callable[[], Tensors]) -> tuple[Callable[[], None], Tensors]:
            graph = torch.cuda.CUDAGraph()
            # Other threads, such as NCCL's watchdog, go on calling CUDA.
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                outputs = work()
            return graph.replay, outputs

        return capture

    def select(self, assigned: str | None) -> None:
        """Makes the accelerator that Ray assigned the current device, whether or not Ray hid the others."""
        if self.kind != "cpu":
            visible = os.environ.get(HARDWARE[self.kind].visible_variable)
            index = 0 if assigned is None else visible.split(",").index(assigned) if visible else int(assigned)
            _device_module(self.kind).set_device(index)
            torch.zeros(1, device=self.kind)  # Until a device is in use, a device mesh would choose one itself.
        if self.kind == "cuda":
            torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN builds a plan for each new sequence length.
            set_cuda_defaults()

    def visible_id(self) -> str:
        """Returns the id that a child process must list among its visible devices to get the current device."""
        if self.kind == "cpu":
            return ""
        visible, index = (
            os.environ.get(HARDWARE[self.kind].visible_variable),
            _device_module(self.kind).current_device(),
        )
        return visible.split(",")[index] if visible else str(index)

    def to_host(self, tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """Copies tensors to the host with one sync for all. PyTorch pins the memory of such copies, and reuses it."""
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self.synchronize()
        return copies

    def release_memory(self) -> None:
        """Returns the memory that PyTorch has cached to the device, so that other processes can use it."""
        if self.kind != "cpu":
            gc.collect()
            _device_module(self.kind).empty_cache()

    def make_deterministic(self) -> None:
        """Turns on deterministic algorithms for the rest of the process.

        Call it before the first matmul, which is when cuBLAS reads its environment variable.
        """
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)

    def synchronize(self) -> None:
        _device_module(self.kind).synchronize()

    def profiler(self) -> torch.profiler.profile:
        """Returns a PyTorch profiler for this device. On an NPU, it records only the host's activity."""
        kinds = torch.profiler.ProfilerActivity
        return torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA] if self.kind == "cuda" else [kinds.CPU])

    def describe(self) -> str:
        return (
            f"CPU, {torch.get_num_threads()} threads"
            if self.kind == "cpu"
            else _device_module(self.kind).get_device_name()
        )

    def take_memory_peaks(self) -> dict[str, float]:
        """Returns the peak allocated and reserved GiB since the last call, and resets them. It is empty on a CPU."""
        if self.kind == "cpu":
            return {}
        module = _device_module(self.kind)
        peaks = {"allocated": module.max_memory_allocated(), "reserved": module.max_memory_reserved()}
        module.reset_peak_memory_stats()
        return {f"max_memory_{name}_gb": peak / 2**30 for name, peak in peaks.items()}
