"""Has the real `torch.compile` generate its Triton kernels for an H100, on the traced GPU. None of them is run."""

import contextlib
import re
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

REAL_COMPILE = torch.compile
# A row of a reduction that is longer than this is taken to leave the cache before the kernel's next loop reads it.
_CACHED_ROW = 8192


@dataclass(frozen=True)
class Kernel:
    source: str
    bytes_moved: int


class _NotRun(Exception):
    pass


class Inductor:
    """Changes this process for good, so make it only inside `run_traced`."""

    def __init__(self) -> None:
        import triton
        from torch._dynamo.device_interface import CudaInterface
        from torch._inductor import config, scheduler
        from torch._inductor.fx_passes import joint_graph
        from torch._inductor.graph import GraphLowering
        from torch._inductor.runtime import triton_helpers
        from torch._subclasses import fake_tensor
        from triton.backends.compiler import GPUTarget

        self.target, self._generated = GPUTarget("cuda", 90, 32), []
        driver = types.SimpleNamespace(get_current_target=lambda: self.target, get_current_device=lambda: 0)
        triton.runtime.driver.set_active(driver)
        triton_helpers.set_driver_to_gpu = lambda: None
        fake_tensor.init_gpu_context = lambda device: None
        joint_graph.lazy_init = lambda *_: None  # It needs a device, for patterns of attention and matrix products.
        properties = torch.cuda.get_device_properties()
        vars(properties).update(multi_processor_count=132, regs_per_multiprocessor=65536, warp_size=32, gcnArchName="")
        vars(properties).update(
            max_threads_per_multi_processor=2048, max_threads_per_block=1024, L2_cache_size=50 << 20
        )
        for interface in (CudaInterface, CudaInterface.Worker):
            interface.get_device_properties, interface.current_device = lambda *_: properties, lambda: 0
        torch.utils._triton.has_triton = scheduler.has_triton = lambda *_, **__: True
        config.force_disable_caches, config.compile_threads = True, 1
        GraphLowering.compile_to_module = lambda graph: self._generate(graph)

    def kernels_of(
        self, function: Callable[..., Any], options: dict[str, Any], *args: Any, **kwargs: Any
    ) -> list[Kernel]:
        """Returns the kernels that this call has `torch.compile` generate, so none if an earlier call's serve."""
        self._generated = []
        with _disable_current_modes(), contextlib.suppress(_NotRun):
            REAL_COMPILE(function, fullgraph=True, **options)(*args, **kwargs)
        return self._generated

    def _generate(self, graph: Any) -> Any:
        code = graph.codegen()[0].value
        sources = dict(re.findall(r"async_compile.triton\('(\w+)', '''(.*?)'''", code, re.DOTALL))
        launched = [sources[name] for name in re.findall(r"(\w+)\.run\(", code)]
        nodes = [node for node in graph.scheduler.nodes if type(node).__name__ != "NopKernelSchedulerNode"]
        assert len(nodes) == len(launched), code  # Anything else would be a call of an unfused operator.
        for source, node in zip(launched, nodes, strict=True):
            row = re.search(r"r0_numel = (\d+)", source)
            loops = source.count("for r0_offset in") if row and int(row[1]) > _CACHED_ROW else 1
            size = node.get_write_buffer_sizes() + max(1, loops) * node.get_read_buffer_sizes()
            self._generated.append(Kernel(source, size))

        def call(_: Any) -> None:
            raise _NotRun

        return types.SimpleNamespace(call=call, key="", __file__="")
