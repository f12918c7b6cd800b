"""Collects one step's metrics."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from workers.batch import Group
from workers.models.packing import packed_length


class StepMetrics:
    """The metrics of one step, by name. Values given to `add` are averaged, and values given to `count` are summed."""

    def __init__(
        self,
        step: int,
        on_phase: Callable[[str], None] = lambda _: None,
        show_groups: Callable[[int, int], None] = lambda *_: None,
    ) -> None:
        """`on_phase` is told the name of the innermost running timer whenever it changes, and "" if none runs.

        The step calls `show_groups` with the number of groups that are generated, and the number in all.
        """
        self._on_phase, self._phase = on_phase, ""
        self.show_groups = show_groups
        self._sums: dict[str, float] = {"training/global_step": step}
        self._averaged: dict[str, list[float]] = defaultdict(list)

    def add(self, name: str, value: float) -> None:
        self._averaged[name].append(value)

    def add_all(self, values: Mapping[str, float], prefix: str = "") -> None:
        for name, value in values.items():
            self.add(prefix + name, value)

    def count(self, name: str, amount: float) -> None:
        self._sums[name] = self._sums.get(name, 0) + amount

    def count_all(self, amounts: Mapping[str, float]) -> None:
        for name, amount in amounts.items():
            self.count(name, amount)

    def count_saved_tokens(self, reason: str, groups: Iterable[Group]) -> None:
        """Counts the tokens of groups for which a pass was skipped."""
        tokens = sum(map(packed_length, groups))
        self.count(f"perf/saved_tokens/{reason}", tokens)
        self.count("perf/saved_tokens", tokens)

    @contextlib.contextmanager
    def timer(self, phase: str) -> Iterator[None]:
        """Adds the seconds that the block takes to `timing_s/<phase>`."""
        start, outer, self._phase = time.perf_counter(), self._phase, phase
        self._on_phase(phase)
        yield
        self._phase = outer
        self._on_phase(outer)
        self.count(f"timing_s/{phase}", time.perf_counter() - start)

    def as_record(self) -> dict[str, float]:
        """Returns the step's line of `metrics.jsonl`."""
        record = {**self._sums, **{name: sum(values) / len(values) for name, values in self._averaged.items()}}
        if "timing_s/step" in record:
            record.setdefault("perf/saved_tokens", 0)
            record["perf/time_per_step"] = record["timing_s/step"]
        return record
