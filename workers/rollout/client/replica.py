"""Which ranks share one replica of an engine, and in what order."""

from workers.cluster.group import T
from workers.rank import RankContext
from workers.rollout.servers.messages import ReplicaRank


class Replica:
    """All ranks of the pool make theirs together."""

    def __init__(self, rank: RankContext, size: int, ranks_per_node: int) -> None:
        addresses, devices = zip(*rank.all_gather((rank.address(), rank.device.visible_id())), strict=True)
        first = rank.index // size * size

        def place(index: int) -> tuple[int, int, str]:
            """Ray deals out a node's devices in any order, and Ascend wants them listed in rising order."""
            return index // ranks_per_node, len(devices[index]), devices[index]

        self.rank = rank
        self.members = sorted(range(first, first + size), key=place)  # The pool's ranks, by seat.
        node = rank.index // ranks_per_node
        self.devices_here = [devices[index] for index in self.members if index // ranks_per_node == node]
        self.is_first = rank.index == self.members[0]
        own = rank.rendezvous.open(list(addresses[first : first + size])).url if self.is_first else ""
        url = self.gather(own)[0]
        self.seat = ReplicaRank(self.members.index(rank.index), size, size // len(self.devices_here), url)
        self.is_first_on_node = self.seat.index % self.seat.per_node == 0

    def gather(self, value: T) -> list[T]:
        """Each seat's value, once every rank of the pool has called."""
        values = self.rank.all_gather(value)
        return [values[index] for index in self.members]
