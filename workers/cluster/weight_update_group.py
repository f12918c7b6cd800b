"""The process group that carries weights from one process to another pool, apart from each pool's own groups."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from workers.cluster.rendezvous import COLLECTIVE_TIMEOUT, StoreAddress


class WeightUpdateGroup:
    """Broadcasts tensors from member 0 to the others. GPUs use NCCL; other devices use Gloo and host memory."""

    def __init__(self, store: StoreAddress, member: int, members: int, kind: str) -> None:
        self.kind = "cuda" if kind == "cuda" else "cpu"
        backend: Any = dist.ProcessGroupNCCL if kind == "cuda" else dist.ProcessGroupGloo
        self.group = backend(store.connect(members), member, members, COLLECTIVE_TIMEOUT)

    def send(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self.group.broadcast(tensor.to(self.kind).contiguous(), 0).wait()

    def receive(self, tensors: Iterable[Tensor]) -> None:
        """Fills `tensors` in place with what member 0 sends, in the same order."""
        for tensor in tensors:
            buffer = tensor if tensor.device.type == self.kind else torch.empty_like(tensor, device=self.kind)
            self.group.broadcast(buffer, 0).wait()
            tensor.copy_(buffer)
