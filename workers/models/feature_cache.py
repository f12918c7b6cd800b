"""A frozen tower's features, computed once and shared by every role in the process."""

from collections import OrderedDict
from collections.abc import Callable

from torch import Tensor


class FeatureCache:
    """Bounded, in host memory. Evicts the least recently used entry, but never one of the current step.

    Each pass of a step scans its images in order, so plain LRU would miss on
    every image as soon as the step outgrew the cache.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        self._entries: OrderedDict[str, list[Tensor]] = OrderedDict()
        self._step = 0
        self._in_use: set[str] = set()

    def enter_step(self, step: int) -> None:
        if step != self._step:
            self._step, self._in_use = step, set()

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def fetch(self, key: str, compute: Callable[[], list[Tensor]]) -> list[Tensor]:
        """`compute` gives the features in host memory."""
        if key not in self._entries:
            features = compute()
            if not self._make_room(_size(features)):
                return features
            self._entries[key] = features
            self.used_bytes += _size(features)
        self._entries.move_to_end(key)
        self._in_use.add(key)
        return self._entries[key]

    def _make_room(self, needed: int) -> bool:
        while self.used_bytes + needed > self.capacity_bytes:
            oldest = next(iter(self._entries), None)
            if oldest is None or oldest in self._in_use:
                return False
            self.used_bytes -= _size(self._entries.pop(oldest))
        return True


def _size(features: list[Tensor]) -> int:
    return sum(tap.nbytes for tap in features)
