"""Cuts a stream of tensors into runs of bounded size."""

from collections.abc import Iterator


def buckets(sizes: dict[str, int], limit: float) -> Iterator[list[str]]:
    """The names in order, in runs of at most `limit` in size. A larger one goes alone."""
    names: list[str] = []
    filled = 0
    for name, size in sizes.items():
        if names and filled + size > limit:
            yield names
            names, filled = [], 0
        names.append(name)
        filled += size
    if names:
        yield names
