"""Index arithmetic on rectangular blocks of a tensor."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Block:
    """A rectangular block of a Hugging Face tensor."""

    name: str
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def slices(self) -> tuple[slice, ...]:
        """The slices that select this block from the whole tensor."""
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.sizes, strict=True))

    def followed_by(self, other: "Block") -> "Block | None":
        """Returns the block that, flattened, is this block and then `other`, or None if there is no such block."""
        for axis, size in enumerate(self.sizes):
            if other == self.narrow(axis, size, other.sizes[axis]):
                return self.narrow(axis, 0, size + other.sizes[axis])
            if size > 1:
                break
        return None

    def narrow(self, axis: int, start: int, length: int) -> "Block":
        """Returns a part of the block, as `Tensor.narrow` does."""
        offsets, sizes = list(self.offsets), list(self.sizes)
        offsets[axis], sizes[axis] = offsets[axis] + start, length
        return replace(self, offsets=tuple(offsets), sizes=tuple(sizes))

    def flat_range(self, start: int, end: int, axis: int = 0) -> Iterator["Block"]:
        """Yields a few blocks that together hold elements `start` to `end` of the flattened block, in order.

        The axes before `axis` must have length 1.
        """
        if start >= end:
            return
        stride = math.prod(self.sizes[axis + 1 :])
        first, last = -(-start // stride), end // stride  # The range of indices on this axis that is covered in full.
        if first > last:
            yield from self.narrow(axis, last, 1).flat_range(start % stride, end % stride, axis + 1)
            return
        if start % stride:
            yield from self.narrow(axis, first - 1, 1).flat_range(start % stride, stride, axis + 1)
        if first < last:
            yield self.narrow(axis, first, last - first)
        if end % stride:
            yield from self.narrow(axis, last, 1).flat_range(0, end % stride, axis + 1)


def merged(blocks: Iterable[Block]) -> list[Block]:
    """Joins neighbouring blocks of one tensor, such as a rank's experts. The elements keep their flattened order."""
    result: list[Block] = []
    for block in blocks:
        while result and (joined := result[-1].followed_by(block)):
            block = joined
            result.pop()
        result.append(block)
    return result
