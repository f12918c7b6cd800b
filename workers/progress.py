"""Counts a process's steps forward."""

_count = 0


def tick() -> None:
    """One more token, micro-batch or bucket is done."""
    global _count
    _count += 1
