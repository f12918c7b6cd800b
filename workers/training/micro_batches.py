"""Cuts groups into micro-batches. A group is split only when it cannot fit in one by itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from workers.batch import Group
from workers.models.packing import packed_length


@dataclass(frozen=True)
class MicroBatchLimit:
    """The largest micro-batch, counted either in responses or in packed tokens."""

    responses: int | None
    tokens: int  # It applies if `responses` is None. A single response with its prompt may exceed it.
    is_left_to_plan: bool = False  # The config sets neither, so `tokens` is the least that the plan chooses.

    def admits(self, groups: Sequence[Group]) -> bool:
        if self.responses is not None:
            return sum(len(group.responses) for group in groups) <= self.responses
        return sum(map(packed_length, groups)) <= self.tokens


def micro_batches(groups: Sequence[Group], limit: MicroBatchLimit, share_prefix: bool) -> Iterator[list[Group]]:
    """Yields micro-batches that keep the responses in order. Each part of a split group has a copy of the prompt."""
    batch: list[Group] = []
    for group in groups:
        for part in _split_to_fit(group, limit) if share_prefix else _one_group_per_response(group):
            if batch and not limit.admits([*batch, part]):
                yield batch
                batch = []
            batch.append(part)
    if batch:
        yield batch


def _one_group_per_response(group: Group) -> list[Group]:
    return [Group(group.prompt, (response,)) for response in group.responses]


def _split_to_fit(group: Group, limit: MicroBatchLimit) -> Iterator[Group]:
    start = 0
    for end in range(1, len(group.responses)):
        if not limit.admits([Group(group.prompt, group.responses[start : end + 1])]):
            yield Group(group.prompt, group.responses[start:end])
            start = end
    yield Group(group.prompt, group.responses[start:])
