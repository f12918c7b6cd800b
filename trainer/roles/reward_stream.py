"""Sends a batch's groups to the reward workers as they finish generating."""

import threading
from collections.abc import Sequence

from workers.buckets import even_slices
from workers.cluster.group import WorkerGroup
from workers.reward.messages import ScoredGroup, TokenizedGroup
from workers.reward.worker import RewardWorker


class RewardStream:
    """Gives each group to a worker that its index decides. Any thread may add groups.

    A worker has one call at a time, with all of its groups that have finished meanwhile, so that a reward's
    concurrent calls still overlap.
    """

    def __init__(self, workers: WorkerGroup[RewardWorker], count: int, in_whole_slices: bool) -> None:
        """Expects `count` groups.

        With `in_whole_slices`, each worker gets an even slice in one call, whatever the order in which they finish.
        """
        self.workers, self.count = workers, count
        ranks = len(workers.pool)
        if in_whole_slices:
            shares = [range(count)[part] for part in even_slices(count, ranks)]
        else:  # Neighbours finish at about the same time, so they go to different workers.
            shares = [range(rank, count, ranks) for rank in range(ranks)]
        self._rank_of = {index: rank for rank, share in enumerate(shares) for index in share}
        self._least = [len(share) if in_whole_slices else 1 for share in shares]  # The fewest groups in a call.
        self._queued: list[dict[int, TokenizedGroup]] = [{} for _ in shares]
        self._busy: set[int] = set()
        self._scored: dict[int, ScoredGroup] = {}
        self._errors: list[Exception] = []
        self._changed = threading.Condition()

    def add(self, groups: dict[int, TokenizedGroup]) -> None:
        """Starts scoring groups, which are given by index."""
        with self._changed:
            for index, group in groups.items():
                self._queued[self._rank_of[index]][index] = group
            for rank in {self._rank_of[index] for index in groups} - self._busy:
                if len(self._queued[rank]) >= self._least[rank]:
                    self._busy.add(rank)
                    threading.Thread(target=self._score, args=(rank,), name="rewards", daemon=True).start()

    def wait(self, indices: Sequence[int] | None = None) -> list[ScoredGroup]:
        """Returns the results of these groups, or of all. Raises as soon as any worker fails."""
        indices = range(self.count) if indices is None else indices
        with self._changed:
            self._changed.wait_for(lambda: self._errors or all(index in self._scored for index in indices))
        if self._errors:
            raise self._errors[0]
        return [self._scored[index] for index in indices]

    def _score(self, rank: int) -> None:
        """Calls one worker until it has no group left."""
        while groups := self._next_call(rank):
            indices = sorted(groups)
            try:
                in_order = [groups[index] for index in indices]
                (scored,) = self.workers.on_ranks(range(rank, rank + 1), RewardWorker.decode_and_score, in_order)()
                self._scored.update(zip(indices, scored, strict=True))
            except Exception as error:
                self._errors.append(error)

    def _next_call(self, rank: int) -> dict[int, TokenizedGroup]:
        with self._changed:
            groups, self._queued[rank] = {} if self._errors else self._queued[rank], {}
            if not groups:
                self._busy.remove(rank)
            self._changed.notify_all()
            return groups
