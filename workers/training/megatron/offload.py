"""Takes tensors' memory off the device in place, since Megatron's buffers are seen through many views."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

from workers.device import Device


class Offloader:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._parked: dict[UntypedStorage, tuple[int, Tensor | None]] = {}  # Bytes, and their copy on the host.

    def offload(self, tensors: Iterable[Tensor], keep: bool = True) -> None:
        for tensor in tensors:
            if (storage := tensor.untyped_storage()) not in self._parked:
                # A copy that does not block goes to pinned memory.
                kept = _bytes_of(storage).to("cpu", copy=True, non_blocking=True) if keep else None
                self._parked[storage] = storage.nbytes(), kept
                storage.resize_(0)
        if keep:
            self._device.synchronize()

    def restore(self) -> None:
        """What was not kept comes back undefined."""
        while self._parked:
            storage, (size, kept) = self._parked.popitem()
            storage.resize_(size)
            if kept is not None:
                _bytes_of(storage).copy_(kept, non_blocking=True)

    def read(self, tensor: Tensor) -> Tensor:
        """The tensor, wherever it is now."""
        _, kept = self._parked.get(tensor.untyped_storage(), (0, None))
        if kept is None:
            return tensor.detach()
        return kept.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
