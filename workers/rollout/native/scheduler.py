"""Continuous batching: decides which groups run, and gives them pages of the KV cache."""

import itertools
import math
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

    A lone group runs whatever that limit. A sequence that may continue is paused when it ends: it keeps its pages
    and its prompt's, until running ones need them. When it is resumed, it goes before the waiting groups.
    """

    def __init__(self, cache: PagedCache, max_rows: int, max_paused: float = math.inf) -> None:
        self.cache = cache
        self.max_rows, self.max_paused = max_rows, max_paused
        self.waiting: deque[GroupState] = deque()
        self.running: list[GroupState] = []
        self._paused: dict[int, tuple[GroupState, SequenceState]] = {}  # By the request's id.
        self._resuming: deque[tuple[GroupState, SequenceState]] = deque()

    @property
    def is_empty(self) -> bool:
        return not (self.running or self.waiting or self._paused or self._resuming)

    def schedule(self, passes: int) -> list[GroupState]:
        """Gives the running groups pages for this many passes, and returns those that joined and need a prefill.

        A running sequence whose `cached` is set has been resumed, and needs its further tokens computed.
        """
        self._evict_for(passes)
        while len(self.running) > 1 and self._missing_pages(passes) > self.cache.available:
            self.preempt_newest()
        self._admit_resuming()
        joined = [] if self._resuming else self._admit()
        self._evict_for(passes)
        pages = iter(self.cache.take(self._missing_pages(passes)))
        for group in self.running:
            group.pages += itertools.islice(pages, pages_for(group.shared_tokens) - len(group.pages))
            for sequence in group.sequences:
                sequence.pages += itertools.islice(pages, sequence.missing_pages(passes))
        return joined

    def finish(self, should_end: Callable[[SequenceState], bool], with_waiting: bool = False) -> list[RequestResult]:
        """Removes or pauses the running sequences for which `should_end` holds, and returns their results."""
        if with_waiting:
            for entry in [entry for entry in self._resuming if should_end(entry[1])]:
                self._resuming.remove(entry)
                self._wait_anew(*entry)
        results = []
        for group in [*self.running, *(self.waiting if with_waiting else ())]:
            for sequence in list(filter(should_end, group.sequences)):
                results.append(sequence.result(group.prompt_experts))
                group.sequences.remove(sequence)
                if sequence.pauses and len(self._paused) + len(self._resuming) < self.max_paused:
                    self._paused[sequence.request.id] = group, sequence
                    group.paused += 1
                else:
                    self.cache.give_back(sequence.pages)
            if not group.sequences:
                self._free_prompt(group)
                (self.running if group in self.running else self.waiting).remove(group)
        return results

    def resume(self, sequence: SequenceState) -> bool:
        """Queues a new sequence with the pages of the paused one that it continues. Returns False if there is none."""
        group, earlier = self._paused.get(sequence.request.id, (None, None))
        if not (group and earlier and sequence.continues(earlier)):
            self.forget([sequence.request.id])
            return False
        del self._paused[sequence.request.id]
        sequence.take_over(earlier)
        self._resuming.append((group, sequence))
        return True

    def forget(self, ids: Iterable[int]) -> None:
        """Frees the pages of those of these requests that are paused."""
        for entry in filter(None, (self._paused.pop(number, None) for number in ids)):
            self._free_paused(*entry)

    def evict_all(self) -> None:
        """Frees the pages of all sequences that are not running."""
        while self._evict():
            pass

    def preempt_newest(self) -> None:
        """Makes the newest running group wait again. It keeps its tokens, and loses its pages."""
        self.evict_all()
        group = self.running.pop()
        for pages in (group.pages, *(sequence.pages for sequence in group.sequences)):
            self.cache.give_back(pages)
        self.waiting.appendleft(group)

    def _missing_pages(self, passes: int) -> int:
        return sum(group.missing_pages(passes) for group in self.running)

    def _evict_for(self, passes: int) -> None:
        missing = self._missing_pages(passes) if self._paused or self._resuming else -math.inf
        while missing > self.cache.available and self._evict():
            pass

    def _evict(self) -> bool:
        """Frees the pages of the sequence that will probably run last. Returns False if only running ones have any."""
        if self._paused:
            self._free_paused(*self._paused.popitem()[1])
        elif self._resuming:
            self._wait_anew(*self._resuming.pop())
        else:
            return False
        return True

    def _wait_anew(self, group: GroupState, sequence: SequenceState) -> None:
        """Makes a resuming sequence a waiting group of its own, which is prefilled from its prompt on."""
        self._free_paused(group, sequence)
        self.waiting.appendleft(GroupState(group.prompt, group.distribution, [sequence]))

    def _free_paused(self, group: GroupState, sequence: SequenceState) -> None:
        self.cache.give_back(sequence.pages)
        sequence.cached, sequence.states = 0, {}
        group.paused -= 1
        self._free_prompt(group)

    def _free_prompt(self, group: GroupState) -> None:
        if not (group.sequences or group.paused):
            self.cache.give_back(group.pages)

    def _admit_resuming(self) -> None:
        if not self._resuming:
            return
        free_rows, missing = self.max_rows - count_rows(self.running), self._missing_pages(PAGE_SIZE)
        while self._resuming and free_rows > 0:
            group, sequence = self._resuming[0]
            missing += sequence.missing_pages(PAGE_SIZE)
            while missing > self.cache.available and self._paused:
                self._evict()
            if self.running and missing > self.cache.available:
                break
            self._resuming.popleft()
            if not group.sequences:
                self.running.append(group)
            group.sequences.append(sequence)
            group.paused -= 1
            free_rows -= 1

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
