"""Hands a bucket of weights to another process on this machine, as one block that both map."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_NPU_ALLOC_CONF")
_DEVICE_ARGUMENT = 6  # Of `rebuild_cuda_tensor`.


@dataclass(frozen=True)
class Parcel:
    shapes: dict[str, tuple[int, ...]]
    dtype: torch.dtype
    block: str | tuple[Any, ...]  # A file in host memory, or a CUDA IPC handle.

    def open(self) -> dict[str, Tensor]:
        """Views, which last until the sender packs again. Open a parcel once."""
        sizes = list(map(math.prod, self.shapes.values()))
        if isinstance(self.block, str):
            block = torch.from_file(self.block, shared=True, size=sum(sizes), dtype=self.dtype)
        else:
            arguments = list(self.block)
            arguments[_DEVICE_ARGUMENT] = torch.cuda.current_device()  # The two processes number devices differently.
            block = rebuild_cuda_tensor(*arguments)
        pieces = block.split(sizes)
        return {name: piece.view(shape) for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)}


class Packer:
    def __init__(self) -> None:
        self._block: Tensor | None = None
        self._descriptor: int | None = None

    def pack(self, bucket: dict[str, Tensor]) -> Parcel:
        self.release()
        first, sizes = next(iter(bucket.values())), [tensor.numel() for tensor in bucket.values()]
        if first.is_cuda:
            with _fixed_segments():
                block = first.new_empty(sum(sizes))
            self._block = block
        else:
            # Unlike one in /dev/shm, this file has no size limit, and cannot outlive the process.
            self._descriptor = os.memfd_create("lookonce-weights")
            file = f"/proc/{os.getpid()}/fd/{self._descriptor}"
            block = torch.from_file(file, shared=True, size=sum(sizes), dtype=first.dtype)
        for piece, tensor in zip(block.split(sizes), bucket.values(), strict=True):
            piece.view(tensor.shape).copy_(tensor)
        shapes = {name: tuple(tensor.shape) for name, tensor in bucket.items()}
        if not first.is_cuda:
            return Parcel(shapes, first.dtype, file)
        torch.cuda.synchronize()
        return Parcel(shapes, first.dtype, reduce_tensor(block)[1])

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._block = self._descriptor = None


def without_expandable_segments(allocator_settings: str) -> str:
    return re.sub(r"(expandable_segments\s*:\s*)True", r"\1False", allocator_settings)


@contextlib.contextmanager
def _fixed_segments() -> Iterator[None]:
    """Sharing an expandable segment takes a system call that containers forbid."""
    settings = next(filter(None, map(os.environ.get, ALLOCATOR_VARIABLES[:2])), "")
    if (fixed := without_expandable_segments(settings)) == settings:
        yield
        return
    torch._C._accelerator_setAllocatorSettings(fixed)
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)
