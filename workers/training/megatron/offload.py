"""Offloads tensors by resizing their storage in place, since Megatron keeps many views of its buffers."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

from workers.device import Device


class Offloader:
    """Frees tensors' device memory, and later restores it for all their views."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._offloaded: dict[UntypedStorage, tuple[int, Tensor | None]] = {}  # The size in bytes, and the host copy.

    def offload(self, tensors: Iterable[Tensor], keep: bool = True) -> None:
        """Frees the tensors' storages. With `keep`, their values are first copied to the host."""
        for tensor in tensors:
            if (storage := tensor.untyped_storage()) not in self._offloaded:
                # A copy that does not block goes to pinned memory.
                host_copy = _bytes_of(storage).to("cpu", copy=True, non_blocking=True) if keep else None
                self._offloaded[storage] = storage.nbytes(), host_copy
                storage.resize_(0)
        if keep:
            self._device.synchronize()

    def restore(self) -> None:
        """Allocates the storages again. Those that were offloaded without `keep` have undefined values."""
        while self._offloaded:
            storage, (size, host_copy) = self._offloaded.popitem()
            storage.resize_(size)
            if host_copy is not None:
                _bytes_of(storage).copy_(host_copy, non_blocking=True)

    def read(self, tensor: Tensor) -> Tensor:
        """Returns the tensor's values, from the host copy if it is offloaded."""
        _, host_copy = self._offloaded.get(tensor.untyped_storage(), (0, None))
        if host_copy is None:
            return tensor.detach()
        return host_copy.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
