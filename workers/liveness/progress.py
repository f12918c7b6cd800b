"""Counts a process's units of work. The watchdog leaves a run alone while any process's count rises."""

_cells = memoryview(bytearray(8)).cast("Q")


def tick() -> None:
    """Call it after each token, micro-batch, bucket or file: whatever there are many of in a long phase."""
    _cells[0] += 1


def count() -> int:
    return _cells[0]


def count_in(cells: memoryview) -> None:
    """From now on, in the first of these."""
    global _cells
    _cells = cells
