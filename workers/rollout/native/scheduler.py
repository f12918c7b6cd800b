"""Continuous batching: decides which groups run, and gives them pages of the KV cache."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable

from workers.rollout.native.kv_cache import PAGE_SIZE, PagedCache, pages_for
from workers.rollout.native.sequences import GroupState, SequenceState
from workers.rollout.requests import RequestResult

# A prefill interrupts decoding, so waiting groups join only once this fraction of the rows is free.
MIN_FREE_ROWS = 1 / 8


def count_rows(groups: Iterable[GroupState]) -> int:
    return sum(len(group.sequences) for group in groups)


class Scheduler:
    """Runs groups in the order in which they came, within `max_rows` sequences and the cache's limit.

    A lone group runs whatever that limit.
    """

    def __init__(self, cache: PagedCache, max_rows: int) -> None:
        self.cache = cache
        self.max_rows = max_rows
        self.waiting: deque[GroupState] = deque()
        self.running: list[GroupState] = []

    def schedule(self, passes: int) -> list[GroupState]:
        """Gives the running groups pages for this many passes, and returns those that joined and need a prefill."""
        while len(self.running) > 1 and self._missing_pages(passes) > self.cache.available:
            self.preempt_newest()
        joined = self._admit()
        pages = iter(self.cache.take(self._missing_pages(passes)))
        for group in self.running:
            group.pages += itertools.islice(pages, pages_for(group.shared_tokens) - len(group.pages))
            for sequence in group.sequences:
                sequence.pages += itertools.islice(pages, sequence.missing_pages(passes))
        return joined

    def finish(self, should_end: Callable[[SequenceState], bool], with_waiting: bool = False) -> list[RequestResult]:
        """Removes the running sequences for which `should_end` holds, frees their pages, and returns their results."""
        results = []
        for group in [*self.running, *(self.waiting if with_waiting else ())]:
            for sequence in list(filter(should_end, group.sequences)):
                results.append(sequence.result(group.prompt_experts))
                group.sequences.remove(sequence)
                self.cache.give_back(sequence.pages)
            if not group.sequences:
                self.cache.give_back(group.pages)
                (self.running if group in self.running else self.waiting).remove(group)
        return results

    def preempt_newest(self) -> None:
        """Makes the newest running group wait again. It keeps its tokens, and loses its pages."""
        group = self.running.pop()
        for pages in (group.pages, *(sequence.pages for sequence in group.sequences)):
            self.cache.give_back(pages)
        self.waiting.appendleft(group)

    def _missing_pages(self, passes: int) -> int:
        return sum(group.missing_pages(passes) for group in self.running)

    def _admit(self) -> list[GroupState]:
        """Starts waiting groups while every sequence can still grow by a page, and returns them."""
        free_rows, enough = self.max_rows - count_rows(self.running), int(MIN_FREE_ROWS * self.max_rows)
        if not self.waiting or free_rows < min(enough, count_rows(itertools.islice(self.waiting, enough))):
            return []
        before, free_pages = len(self.running), self.cache.available - self._missing_pages(PAGE_SIZE)
        while self.waiting:
            free_rows -= len(self.waiting[0].sequences)
            free_pages -= self.waiting[0].missing_pages(PAGE_SIZE)
            if self.running and min(free_rows, free_pages) < 0:
                break
            self.running.append(self.waiting.popleft())
        return self.running[before:]
