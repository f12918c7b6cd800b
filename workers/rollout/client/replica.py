"""Groups a pool's ranks into the tensor-parallel replicas of an engine."""

from typing import Any

import torch.distributed as dist

from workers.cluster.group import T
from workers.cluster.rendezvous import COLLECTIVE_TIMEOUT
from workers.rank import RankContext
from workers.rollout.servers.messages import ReplicaRank


class Replica:
    """The replica that this rank belongs to. All ranks of the pool must construct theirs together."""

    def __init__(self, rank: RankContext, size: int, ranks_per_node: int) -> None:
        addresses, devices = zip(*rank.all_gather((rank.address(), rank.device.visible_id())), strict=True)
        first = rank.index // size * size

        def device_order(index: int) -> tuple[int, int, str]:
            """Sorts by node and device id. Ray assigns devices in any order, and Ascend needs them in rising order."""
            return index // ranks_per_node, len(devices[index]), devices[index]

        self._first = first
        # Through Gloo, since the values are on the host and the device may be the engine's.
        self._group = dist.new_subgroups(size, timeout=COLLECTIVE_TIMEOUT, backend="gloo")[0] if size > 1 else None
        self.members = sorted(range(first, first + size), key=device_order)  # Pool ranks, in the replica's order.
        node = rank.index // ranks_per_node
        self.devices_here = [devices[index] for index in self.members if index // ranks_per_node == node]
        self.is_first = rank.index == self.members[0]
        hosted_url = rank.rendezvous.open(list(addresses[first : first + size])).url if self.is_first else ""
        url = self.gather(hosted_url)[0]
        self.replica_rank = ReplicaRank(self.members.index(rank.index), size, size // len(self.devices_here), url)
        self.is_first_on_node = self.replica_rank.index % self.replica_rank.per_node == 0

    def gather(self, value: T) -> list[T]:
        """Returns the values of this replica's ranks, in order. All of them must call it, and no other rank waits."""
        values: list[Any] = [value] * len(self.members)
        if self._group:
            dist.all_gather_object(values, value, self._group)
        return [values[index - self._first] for index in self.members]
