"""Counts a process's units of work. The watchdog leaves a run alone while any process's count rises."""

_counter = memoryview(bytearray(8)).cast("Q")


def tick() -> None:
    """Counts one unit of work. Call it after each token, micro-batch, bucket or file of a long phase."""
    _counter[0] += 1


def count() -> int:
    return _counter[0]


def set_counter(counter: memoryview) -> None:
    """Makes `tick` count in the first element of `counter`."""
    global _counter
    _counter = counter
