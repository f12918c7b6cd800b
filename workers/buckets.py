"""Splits a sequence into consecutive parts, either of bounded size or of equal length."""

import itertools
from collections.abc import Iterator
from typing import TypeVar

Name = TypeVar("Name")


def buckets(sizes: dict[Name, int], limit: float) -> Iterator[list[Name]]:
    """Yields the names in order, in buckets whose sizes add up to at most `limit`. A larger item goes alone."""
    names: list[Name] = []
    filled = 0
    for name, size in sizes.items():
        if names and filled + size > limit:
            yield names
            names, filled = [], 0
        names.append(name)
        filled += size
    if names:
        yield names


def even_slices(length: int, count: int) -> list[slice]:
    """Splits `range(length)` into `count` slices of nearly equal length. Some are empty if `count` is larger."""
    bounds = (length * number // count for number in range(count + 1))
    return [slice(start, end) for start, end in itertools.pairwise(bounds)]
