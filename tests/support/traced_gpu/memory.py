"""The traced GPU's memory: CUDA tensors whose addresses point at nothing, and the count of their bytes.

Integers and booleans decide shapes and control flow, so their values are kept on the host. Every float reads as zero.
"""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage

CUDA = torch.device("cuda", 0)
BLOCK = 512  # PyTorch's allocator rounds every size up to a multiple of this.


@dataclass(frozen=True)
class Layout:
    """All that is needed to allocate a tensor."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    offset: int
    size: int  # Bytes of its storage.

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        size = tensor.untyped_storage().nbytes()
        return cls(tensor.shape, tensor.stride(), tensor.dtype, int(tensor.storage_offset()), size)


@dataclass
class Allocation:
    size: int = 0
    values: Tensor | None = None  # uint8, on the host. It is made when integers are first read or written.


def allocation_of(storage: UntypedStorage) -> Allocation:
    return vars(storage)["allocation"]


class Memory:
    def __init__(self) -> None:
        self.allocated = self.peak = 0
        self._next_address = BLOCK

    def allocate(self, layout: Layout) -> Tensor:
        """A plain CUDA tensor. A real kernel that reached it would fail, so the dispatch mode lets none through."""
        address, self._next_address = self._next_address, self._next_address + _rounded(layout.size)
        storage = torch._C._construct_storage_from_data_pointer(address, CUDA, layout.size)
        allocation = vars(storage)["allocation"] = Allocation()
        self.resize(allocation, layout.size)
        weakref.finalize(storage, self.resize, allocation, 0)
        metadata = {"size": layout.shape, "stride": layout.stride, "storage_offset": layout.offset}
        return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata({**metadata, "dtype": layout.dtype}, storage)

    def resize(self, allocation: Allocation, size: int) -> None:
        self.allocated += _rounded(size) - _rounded(allocation.size)
        if size:
            self.peak = max(self.peak, self.allocated)
        allocation.size = size


def _rounded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def values_of(tensor: Tensor) -> Tensor:
    """A host tensor that stands for this one. For integers it is a view, so writing to it changes their values."""
    if not tensor.is_cuda:
        return tensor
    if tensor.is_floating_point():
        return torch.zeros(tensor.shape, dtype=tensor.dtype)
    allocation = allocation_of(tensor.untyped_storage())
    if allocation.values is None:
        allocation.values = torch.zeros(_rounded(allocation.size + 1), dtype=torch.uint8)
    return allocation.values.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def on_meta(tensor: Tensor) -> Tensor:
    if not tensor.is_cuda:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def pin(tensor: Tensor) -> Tensor:
    """Marks host memory as page-locked."""
    vars(tensor.untyped_storage())["is_page_locked"] = True
    return tensor


def is_pinned(tensor: Tensor) -> bool:
    return "is_page_locked" in vars(tensor.untyped_storage())
