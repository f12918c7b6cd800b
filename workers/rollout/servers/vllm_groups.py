"""vLLM's data parallelism: several tensor-parallel groups that have their own requests, and share the experts."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from vllm.config import parallel

from workers.rollout.servers.messages import Completion, ReplicaRank


class AttentionGroups:
    """Divides a replica's requests among its groups. Every process of the replica must make the same calls."""

    def __init__(self, engine: Any, count: int, replica_rank: ReplicaRank) -> None:
        self.engine = engine
        self.index = replica_rank.index * count // replica_rank.size
        self._loads = [0] * count  # The unfinished requests of each group, which all processes count alike.

    def takes(self, requests: int) -> bool:
        """Assigns a prompt's requests to the group that has the fewest, and returns whether that is this one."""
        chosen = self._loads.index(min(self._loads))
        self._loads[chosen] += requests
        return chosen == self.index

    def any_has_requests(self) -> bool:
        """It must precede each step, since it also has an idle group run an empty batch to serve its experts."""
        self.engine.should_execute_dummy_batch = False  # An earlier answer may be out of date.
        return bool(self.engine.has_unfinished_requests())

    def gather(self, completions: list[Completion]) -> list[Completion]:
        """Returns the completions of all groups, given this one's."""
        by_group: list[Any] = [completions] * len(self._loads)
        if len(by_group) > 1:
            dist.all_gather_object(by_group, completions, self.engine.dp_group)
        self._loads = [load - len(ended) for load, ended in zip(self._loads, by_group, strict=True)]
        return [completion for ended in by_group for completion in ended]


@contextlib.contextmanager
def without_free_ports() -> Iterator[None]:
    """Keeps vLLM from trying ports on every interface for its groups, which meet through our rendezvous."""
    original, parallel.get_open_ports_list = parallel.get_open_ports_list, lambda count: [0] * count
    try:
        yield
    finally:
        parallel.get_open_ports_list = original
