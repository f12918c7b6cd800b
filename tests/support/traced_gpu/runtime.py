"""Makes this process believe that it has one H100. That cannot be undone, so it needs a process of its own."""

import contextlib
import ctypes
import functools
import os
import types
from collections.abc import Iterator
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage

from tests.support.traced_gpu.compiled import counted
from tests.support.traced_gpu.counts import Counts
from tests.support.traced_gpu.gpu import TracedGpu
from tests.support.traced_gpu.memory import CUDA, allocation_of

_PROPERTIES = types.SimpleNamespace(name="Traced H100", total_memory=80 * 2**30, major=9, minor=0)
_KEPT: list[Any] = []  # What C++ points to.


def install() -> TracedGpu:
    if not torch.backends.cuda.is_built():
        raise RuntimeError("It is not built for CUDA.")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # A real GPU stays out of it.
    gpu = TracedGpu()
    torch._C._ensureCUDADeviceGuardSet()  # Selecting a device or a stream then does nothing.
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor(..., device=)` then uploads where the mode sees it.
    torch.autograd.set_multithreading_enabled(False)
    _deny_primary_context()
    _replace_cuda_module(gpu)
    _replace_graphs(gpu)
    _replace_storage_resizing(gpu)
    _replace_attention_choice()
    vars(torch).update(compile=functools.partial(counted, gpu))
    return gpu.__enter__()


def join_fake_ranks(ranks: int) -> dist.Store:
    """Makes this process rank 0 of a process group whose other ranks do not exist."""
    # These are private, so they are imported where the self-check can report their loss.
    from torch.distributed._tools import fake_collectives  # noqa: F401  It gives the collectives their meta kernels.
    from torch.testing._internal.distributed.fake_pg import FakeStore

    store = FakeStore()
    dist.init_process_group("fake", rank=0, world_size=ranks, store=store)
    return store


def _deny_primary_context() -> None:
    """`backward` asks CUDA's hooks whether the device has a context, and without a driver that raises.

    Python cannot reach the hooks, so they get a copy of their C++ method table in which that method answers no.
    """
    get_hooks = ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so")["_ZN2at6detail12getCUDAHooksEv"]
    get_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks, word = get_hooks(), ctypes.sizeof(ctypes.c_void_p)
    # Two words of type information come before the methods. The fifth method is `hasPrimaryContext`.
    header, method, enough = 2, 4, 96
    table = (ctypes.c_void_p * enough)()
    ctypes.memmove(table, hooks[0] - header * word, enough * word)
    answer = ctypes.CFUNCTYPE(ctypes.c_bool)(bool)
    table[header + method] = ctypes.cast(answer, ctypes.c_void_p)
    hooks[0] = ctypes.addressof(table) + header * word
    _KEPT.extend([table, answer])


def _replace_cuda_module(gpu: TracedGpu) -> None:
    class Stream(contextlib.nullcontext[None]):
        """A stream, an event, or the context that selects one. All work is traced in order, so none has to wait."""

        device = CUDA

        def __init__(self, *_: Any, **__: Any) -> None:
            super().__init__()

        def record(self, *_: Any) -> Self:
            return self

        record_event = wait = wait_event = wait_stream = query = record

        def synchronize(self, *_: Any) -> None:
            gpu.sync("synchronize")

    answers = {
        **dict.fromkeys(("_lazy_init", "set_device", "set_rng_state", "empty_cache")),
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), True),
        "device_count": 1,
        "current_device": 0,
        "get_device_name": _PROPERTIES.name,
        "get_device_properties": _PROPERTIES,
        "get_device_capability": (_PROPERTIES.major, _PROPERTIES.minor),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
    }
    replacements: dict[str, Any] = {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}
    replacements |= dict.fromkeys(("Stream", "Event", "current_stream", "stream", "device"), Stream)
    replacements |= {"synchronize": Stream().synchronize, "is_current_stream_capturing": lambda: gpu.is_capturing}
    vars(torch.cuda).update(replacements)


def _replace_graphs(gpu: TracedGpu) -> None:
    class Graph:
        def __init__(self) -> None:
            self.captured = Counts()

        def replay(self) -> None:
            gpu.counts.graph_replays += 1
            gpu.counts.kernels += self.captured.kernels
            for key, seconds in self.captured.seconds.items():
                gpu.counts.seconds[key] += seconds

    @contextlib.contextmanager
    def capture(graph: Graph, *_: Any, **__: Any) -> Iterator[None]:
        gpu.sync("graph capture")  # As `torch.cuda.graph` begins.
        gpu.counts.graph_captures += 1
        counts, gpu.counts, gpu.is_capturing = gpu.counts, graph.captured, True
        try:
            yield
        finally:
            gpu.counts, gpu.is_capturing = counts, False

    vars(torch.cuda).update(CUDAGraph=Graph, graph=capture, graph_pool_handle=object)


def _replace_storage_resizing(gpu: TracedGpu) -> None:
    """FSDP2 frees gathered weights by resizing their storage, which is no operator."""
    real_size, real_resize = UntypedStorage.size, UntypedStorage.resize_

    def size(storage: UntypedStorage) -> int:
        return allocation_of(storage).size if storage.is_cuda else real_size(storage)

    def resize(storage: UntypedStorage, size: int) -> None:
        gpu.memory.resize(allocation_of(storage), size) if storage.is_cuda else real_resize(storage, size)

    for name, method in {"size": size, "resize_": resize}.items():
        setattr(UntypedStorage, name, method)


def _replace_attention_choice() -> None:
    """SDPA asks the driver which kernel to use. This takes flash attention where it can, else the efficient one."""
    aten = torch.ops.aten

    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        dropout: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if mask is None and query.dtype != torch.float32:
            return aten._scaled_dot_product_flash_attention(query, key, value, dropout, is_causal, scale=scale)[0]
        if enable_gqa:
            key, value = (own.repeat_interleave(query.shape[1] // own.shape[1], dim=1) for own in (key, value))
        if mask is not None:
            mask = mask.to(query.dtype).expand(*query.shape[:3], -1)
        kernel = aten._scaled_dot_product_efficient_attention
        return kernel(query, key, value, mask, True, dropout, is_causal, scale=scale)[0]

    library = torch.library.Library("aten", "IMPL")
    for key in ("AutogradCUDA", "CUDA"):
        library.impl("scaled_dot_product_attention", attend, key)
    _KEPT.append(library)
