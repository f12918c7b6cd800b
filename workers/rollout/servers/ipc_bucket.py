"""Passes weights or pixels to other processes on the same node, as one block of shared memory."""

import ctypes
import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from workers.allocator import fixed_segments

_MFD_CLOEXEC = 1
_DEVICE_ARGUMENT = 6  # The position of the device among `rebuild_cuda_tensor`'s arguments.


@dataclass(frozen=True)
class IpcBucket:
    """A picklable handle on tensors in shared host memory or CUDA memory."""

    shapes: dict[str, tuple[int, ...]]
    dtype: torch.dtype
    block: str | tuple[Any, ...]  # A file in host memory, or a CUDA IPC handle.

    def open(self) -> dict[str, Tensor]:
        """Returns views of the tensors, which are valid until the sender packs again. Open a bucket only once."""
        sizes = list(map(math.prod, self.shapes.values()))
        if isinstance(self.block, str):
            block = torch.from_file(self.block, shared=True, size=sum(sizes), dtype=self.dtype)
        else:
            arguments = list(self.block)
            arguments[_DEVICE_ARGUMENT] = torch.cuda.current_device()  # The two processes number devices differently.
            block = rebuild_cuda_tensor(*arguments)
        pieces = block.split(sizes)
        return {name: piece.view(shape) for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)}


class BucketWriter:
    """Packs tensors into shared memory, and keeps the last bucket alive."""

    def __init__(self) -> None:
        self._block: Tensor | None = None
        self._descriptor: int | None = None

    def pack(self, bucket: dict[str, Tensor]) -> IpcBucket:
        """Copies tensors of one dtype and device into a new bucket, and frees the previous one."""
        self.release()
        first, sizes = next(iter(bucket.values())), [tensor.numel() for tensor in bucket.values()]
        on_gpu = first.device.type == "cuda"  # Under MindSpeed, `is_cuda` is true on an NPU.
        if on_gpu:
            with fixed_segments():
                block = first.new_empty(sum(sizes))
            self._block = block
        else:
            file = self._open_file()
            block = torch.from_file(file, shared=True, size=sum(sizes), dtype=first.dtype)
        for piece, tensor in zip(block.split(sizes), bucket.values(), strict=True):
            piece.view(tensor.shape).copy_(tensor)
        shapes = {name: tuple(tensor.shape) for name, tensor in bucket.items()}
        if not on_gpu:
            return IpcBucket(shapes, first.dtype, file)
        torch.cuda.synchronize()
        return IpcBucket(shapes, first.dtype, reduce_tensor(block)[1])

    def pack_bytes(self, arrays: dict[str, np.ndarray]) -> IpcBucket:
        """Packs contiguous uint8 arrays, which may be read-only, in host memory."""
        self.release()
        file = self._open_file()
        with open(file, "wb") as stream:
            stream.writelines(array.data for array in arrays.values())
        return IpcBucket({name: array.shape for name, array in arrays.items()}, torch.uint8, file)

    def release(self) -> None:
        """Frees the last bucket."""
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._block = self._descriptor = None

    def _open_file(self) -> str:
        """Creates an anonymous file in memory, and returns a path by which other processes can open it.

        Unlike a file in /dev/shm, it has no size limit, and cannot outlive this process.
        """
        # The C library is called, since conda's Python is built without `os.memfd_create`.
        descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"lookonce-bucket", _MFD_CLOEXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._descriptor = descriptor
        return f"/proc/{os.getpid()}/fd/{self._descriptor}"
