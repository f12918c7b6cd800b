"""A broadcast from one process to those of another pool, beside the process groups that each pool has."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from workers.cluster.rendezvous import COLLECTIVE_TIMEOUT, StoreAddress


class WeightUpdateGroup:
    """Member 0 sends. GPUs use NCCL; all else goes through host memory."""

    def __init__(self, point: StoreAddress, member: int, members: int, kind: str) -> None:
        self.kind = "cuda" if kind == "cuda" else "cpu"
        backend: Any = dist.ProcessGroupNCCL if kind == "cuda" else dist.ProcessGroupGloo
        self.group = backend(point.connect(members), member, members, COLLECTIVE_TIMEOUT)

    def send(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self.group.broadcast(tensor.to(self.kind).contiguous(), 0).wait()

    def receive(self, tensors: Iterable[Tensor]) -> None:
        """Fills them."""
        for tensor in tensors:
            landing = tensor if tensor.device.type == self.kind else torch.empty_like(tensor, device=self.kind)
            self.group.broadcast(landing, 0).wait()
            tensor.copy_(landing)
