"""Caches a frozen vision tower's features, for all roles in a process."""

from collections import OrderedDict
from collections.abc import Callable

from torch import Tensor


class FeatureCache:
    """An LRU cache that never evicts an entry which the current step has used.

    Each pass of a step reads its images in the same order, so plain LRU would miss on every image as soon as the step
    outgrew the cache.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        self._entries: OrderedDict[str, list[Tensor]] = OrderedDict()
        self._step = 0
        self._in_use: set[str] = set()

    def enter_step(self, step: int) -> None:
        """Makes the entries of earlier steps evictable."""
        if step != self._step:
            self._step, self._in_use = step, set()

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def fetch(self, key: str, compute: Callable[[], list[Tensor]]) -> list[Tensor]:
        """Returns the cached features, or calls `compute`. They stay on the device that computed them."""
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
        """Evicts entries until `needed` bytes are free, and returns whether that was possible."""
        while self.used_bytes + needed > self.capacity_bytes:
            oldest = next(iter(self._entries), None)
            if oldest is None or oldest in self._in_use:
                return False
            self.used_bytes -= _size(self._entries.pop(oldest))
        return True


def _size(features: list[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in features)
