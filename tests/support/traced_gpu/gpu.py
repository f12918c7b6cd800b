"""The dispatch mode that takes the place of CUDA's kernels. It treats each operator as CUDA would, and counts."""

import contextlib
import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.traced_gpu.counts import Copy, Counts
from tests.support.traced_gpu.memory import Layout, Memory, is_pinned, on_meta, pin, values_of
from tests.support.traced_gpu.results import (
    compute_integers,
    infer_result,
    map_nested,
    name_of,
    signature_of,
    tensors_in,
)
from tests.support.traced_gpu.time_model import (
    MEMORY_BOUND,
    bytes_of,
    collective_seconds,
    kernel_seconds,
    memory_seconds,
)

Handler = Callable[..., Any]  # Takes the operator, and then its arguments.

_ROOT = Path(__file__).parents[3]
_PRODUCT = (f"{_ROOT}/workers/", f"{_ROOT}/trainer/")
_ALIASES = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}  # Views that their schemas do not declare.
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "record_stream"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_INNER_SYNC = {"masked_scatter_backward"}  # It calls `masked_select` where no dispatch mode sees it.
_READS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
# Longer downloads of floats are weights or features, which the host never reads. Their pages stay untouched.
_MAX_FLOATS_WRITTEN = 2**18


class TracedGpu(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.memory = Memory()
        self.phases: dict[str, Counts] = defaultdict(Counts)
        self.counts = Counts()  # Of the present phase. What happens outside all phases is dropped.
        self.is_capturing = False
        self._results: dict[Any, Any] = {}  # By operator and arguments: meta kernels are slow, and layers repeat.

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Counts under this name meanwhile. A phase inside another is left out of the outer one."""
        outer = self._switch_to(self.phases[name])
        try:
            yield
        finally:
            self._switch_to(outer)

    def _switch_to(self, counts: Counts) -> Counts:
        ended, self.counts = self.counts, counts
        ended.peak_bytes = max(ended.peak_bytes, self.memory.peak)
        self.memory.peak = 0  # So a phase is not charged with what it begins by freeing.
        return ended

    def sync(self, cause: str) -> None:
        """The host waits for the device."""
        place = f"{_product_line()} {cause}".strip()
        if self.is_capturing:
            raise RuntimeError(f"The host waits for the device while a CUDA graph is captured: {place}.")
        self.counts.syncs[place] += 1

    def __torch_dispatch__(self, operator: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # DTensor infers shapes under it.
            return operator(*args, **kwargs)
        if any(kind is not Tensor for kind in types):
            return NotImplemented  # A DTensor comes back as its local tensors.
        handler, on_host = _handlers(operator)
        device = kwargs.get("device")
        if on_host or (device and device.type == "cuda") or any(own.is_cuda for own in tensors_in(args, kwargs)):
            return handler(self, operator, *args, **kwargs)
        return _run_on_host(operator, *args, **kwargs)

    def _decompose(self, operator: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        """Autograd does this before any dispatch mode, but not in inference mode."""
        with self:
            return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    def _python_kernel(self, operator: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        """FSDP2's own operators are written in terms of others."""
        with self:
            return operator._op_dk(DispatchKey.CUDA, *args, **kwargs)

    def _view(self, operator: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        return operator(*args, **kwargs)

    def _kernel(self, operator: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        name, inputs = name_of(operator), tensors_in(args, kwargs)
        if (device := kwargs.get("device")) and device.type != "cuda":  # Such as `empty_like(..., device="cpu")`.
            return _run_on_host(operator, *map_nested(on_meta, args), **kwargs)
        if name not in _INDEXING and not device and any(own.dim() and not own.is_cuda for own in inputs):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got cuda and cpu.")
        result = self._allocate_result(operator, args, kwargs)
        if name not in _NO_KERNEL:
            kind, seconds = kernel_seconds(operator, args, kwargs, result)
            self.counts.add_kernels(kind, name, seconds)
            compute_integers(operator, args, kwargs, result)
        if name in _INNER_SYNC:
            self.sync(name)
        return result

    def _allocate_result(self, operator: OpOverload, args: Any, kwargs: Any) -> Any:
        key = (operator, signature_of(args), tuple(kwargs), signature_of(tuple(kwargs.values())))
        if key not in self._results:
            self._results[key] = infer_result(operator, args, kwargs)
        inputs = tensors_in(args, kwargs)

        def build(part: Any) -> Any:
            return self.memory.allocate(part) if isinstance(part, Layout) else inputs[part.start]

        return map_nested(build, self._results[key], (Layout, slice))

    def _read_values(self, operator: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        """The result is a Python number, or its shape depends on the values."""
        if kwargs.get("output_size") is None:
            self.sync(name_of(operator))

        def to_device(values: Tensor) -> Tensor:
            tensor = self.memory.allocate(Layout.of(values))
            seconds = memory_seconds(bytes_of([tensor, *tensors_in(args, kwargs)]))
            self.counts.add_kernels(MEMORY_BOUND, name_of(operator), seconds)
            values_of(tensor).copy_(values)
            return tensor

        return map_nested(to_device, operator(*map_nested(values_of, args), **kwargs))

    def _index(self, operator: OpOverload, /, tensor: Tensor, indices: Any, *rest: Any, **kwargs: Any) -> Any:
        """As CUDA does, it uploads indices that are on the host, and turns a mask into indices."""
        if not tensor.is_cuda:
            raise RuntimeError("Indices should be either on cpu or on the same device as the indexed tensor (cpu).")
        with self:
            is_mask = [index is not None and index.dtype == torch.bool for index in indices]
            if is_mask == [True] and rest and not rest[0].is_cuda and rest[0].numel() == 1:
                mask = indices[0].to(tensor.device)[(...,) + (None,) * (tensor.dim() - indices[0].dim())]
                return (tensor.masked_fill_ if operator._schema.is_mutable else tensor.masked_fill)(
                    mask, rest[0].item()
                )
            parts = (
                index.nonzero().unbind(1) if mask else [index] for index, mask in zip(indices, is_mask, strict=True)
            )
            indices, rest = map_nested(Tensor.cuda, ([index for part in parts for index in part], rest))
        return self._kernel(operator, tensor, indices, *rest, **kwargs)

    def _to_copy(self, operator: OpOverload, /, source: Tensor, non_blocking: bool = False, **kwargs: Any) -> Tensor:
        device = kwargs.pop("device", None) or source.device
        if source.is_cuda and device.type == "cuda":
            return self._kernel(operator, source, **kwargs)
        kwargs["pin_memory"] = non_blocking and device.type == "cpu"  # As PyTorch does.
        with self:
            target = torch.empty_like(source, device=device, **kwargs)
            return target if target.is_meta else target.copy_(source, non_blocking)

    def _copy(self, operator: OpOverload, /, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        if target.is_cuda and source.is_cuda:
            return self._kernel(operator, target, source)
        if not target.numel():
            return target
        on_device, on_host = (target, source) if target.is_cuda else (source, target)
        # A blocking copy converts the type on the host. A download into pageable memory always blocks.
        dtype = on_host.dtype if non_blocking else on_device.dtype
        is_blocking = not non_blocking or not (target.is_cuda or is_pinned(on_host))
        if is_blocking:
            self.sync("upload" if target.is_cuda else "download")
        size, label = target.numel() * dtype.itemsize, str(dtype).removeprefix("torch.")
        self.counts.copies.append(Copy(target.is_cuda, label, size, is_pinned(on_host), is_blocking))
        if not target.is_floating_point() or (not target.is_cuda and target.numel() <= _MAX_FLOATS_WRITTEN):
            values_of(target).copy_(values_of(source))
        return target

    def _collective(self, operator: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        """Nothing arrives from the other ranks."""
        inputs, stand_ins = tensors_in(args, kwargs), map_nested(on_meta, args)
        if name_of(operator) in ("wait_tensor", "_wrap_tensor_autograd"):
            return inputs[0]
        originals = dict(zip(map(id, tensors_in(stand_ins, {})), inputs, strict=True))

        def build(own: Tensor) -> Tensor:
            return originals[id(own)] if id(own) in originals else self.memory.allocate(Layout.of(own))

        result = map_nested(build, operator(*stand_ins, **kwargs))
        self.counts.collectives += 1
        size = max(sum(own.nbytes for own in tensors_in([part], {})) for part in (*args, result))
        self.counts.collective_bytes += size
        self.counts.collective_seconds += collective_seconds(name_of(operator), size)
        return result

    def _is_pinned(self, operator: OpOverload, /, tensor: Tensor, device: Any = None) -> bool:
        return is_pinned(tensor)

    def _pin_memory(self, operator: OpOverload, /, tensor: Tensor, device: Any = None) -> Tensor:
        return pin(tensor.clone())


@functools.cache
def _handlers(operator: OpOverload) -> tuple[Handler, bool]:
    """The method that runs an operator, and whether it does so for host tensors too."""
    name, has_kernel = name_of(operator), operator.has_kernel_for_dispatch_key
    if name in ("is_pinned", "_pin_memory"):
        return getattr(TracedGpu, f"_{name.lstrip('_')}"), True
    if "c10d" in operator.namespace:
        return TracedGpu._collective, False
    if operator.namespace == "fsdp":
        return TracedGpu._python_kernel, False
    if has_kernel(DispatchKey.CompositeImplicitAutograd) and not has_kernel(DispatchKey.CUDA):
        return TracedGpu._decompose, name in ("to", "pin_memory")
    if operator.is_view or torch.Tag.inplace_view in operator.tags or name in _ALIASES:
        return TracedGpu._view, False
    if name in _INDEXING:
        return TracedGpu._index, False
    if _READS_VALUES & set(operator.tags):
        return TracedGpu._read_values, False
    copies: dict[str, Handler] = {"_to_copy": TracedGpu._to_copy, "copy_": TracedGpu._copy}
    return copies.get(name, TracedGpu._kernel), False


def _run_on_host(operator: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("pin_memory"):
        return pin(operator(*args, **{**kwargs, "pin_memory": False}))
    return operator(*args, **kwargs)


def _product_line() -> str:
    frame: Any = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith(_PRODUCT):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).relative_to(_ROOT)}:{frame.f_lineno}" if frame else ""
