"""Dispatches a batch to the data-parallel ranks, so that they have equal work and equally many micro-batches."""

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from workers.batch import Group, Objective, Prompt, Response
from workers.buckets import even_slices
from workers.models.families import Family
from workers.models.packing import packed_length
from workers.models.policy import Head
from workers.training.micro_batches import MicroBatchLimit, micro_batches

# A layer does about 24 x hidden^2 operations a token and 4 x hidden a pair of tokens. This is their ratio at 4096.
PAIRS_PER_TOKEN = 6 * 4096


@dataclass(frozen=True)
class MicroBatch:
    """The groups that one rank computes in one forward pass."""

    groups: list[Group]  # Empty if the rank has run out of work. It then runs a dummy, to join the collectives.
    responses: list[int]  # The index of each of its responses in the whole batch.
    any_rank_has_images: bool  # Whether any rank has an image in the micro-batch that it runs at the same time.
    objective: Objective[Any] | None = None  # The loss of its responses, in an update.
    head: Head | None = None  # Only the FSDP2 backend applies one.

    @property
    def response_lengths(self) -> list[int]:
        return [len(response) for group in self.groups for response in group.responses]


@dataclass(frozen=True)
class GroupSlice:
    """Some consecutive responses of a group, with its prompt."""

    group: Group
    first: int  # The index of its first response in the whole batch.


def dummy_group(family: Family) -> Group:
    """Returns a group of one prompt token and one response token, for a rank that has run out of work."""
    token_ids = torch.zeros(1, dtype=torch.long)
    image_mask = token_ids.bool()
    prompt = Prompt(0, token_ids, image_mask, family.positions(image_mask, []), images=())
    return Group(prompt, (Response.sampled([0], [0.0], ()),))


def cost(group: Group, quadratic_share: float = 1.0) -> float:
    """Estimates the work of a group, as its packed tokens plus its attention converted to tokens.

    `quadratic_share` is the fraction of the layers that attend to the whole sequence.
    """
    prompt = len(group.prompt)
    pairs = prompt**2 / 2 + sum(len(response) * (prompt + len(response) / 2) for response in group.responses)
    return packed_length(group) + quadratic_share * pairs / PAIRS_PER_TOKEN


def dispatch(
    groups: Sequence[Group], ranks: int, limit: MicroBatchLimit, share_prefix: bool, quadratic_share: float = 1.0
) -> list[list[MicroBatch]]:
    """Returns each rank's micro-batches. Empty ones are added so that all ranks have equally many."""
    slices = split_for_ranks(groups, ranks)
    costs = [cost(item.group, quadratic_share) for item in slices]
    partitions = [[slices[index] for index in part] for part in balance(costs, ranks)]
    batches_by_rank = [micro_batches([item.group for item in part], limit, share_prefix) for part in partitions]
    indices_by_rank = [
        iter([item.first + offset for item in part for offset in range(len(item.group.responses))])
        for part in partitions
    ]
    dispatched: list[list[MicroBatch]] = [[] for _ in range(ranks)]
    for concurrent in itertools.zip_longest(*batches_by_rank, fillvalue=[]):
        has_images = any(group.images for batch in concurrent for group in batch)
        for rank, batch in enumerate(concurrent):
            responses = [next(indices_by_rank[rank]) for group in batch for _ in group.responses]
            dispatched[rank].append(MicroBatch(batch, responses, has_images))
    return dispatched


def balance(costs: Sequence[float], ranks: int) -> list[list[int]]:
    """Partitions items greedily, the costliest first to the least loaded rank. Returns each rank's indices, sorted."""
    partitions: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, rank = loads[0]
        partitions[rank].append(index)
        heapq.heapreplace(loads, (load + costs[index], rank))
    return list(map(sorted, partitions))


def split_for_ranks(groups: Sequence[Group], ranks: int) -> list[GroupSlice]:
    """Splits the costliest groups if there are fewer groups than ranks. Each slice computes the prompt again."""
    counts, costs = [1] * len(groups), list(map(cost, groups))
    for _ in range(ranks - len(groups)):
        if divisible := [index for index, group in enumerate(groups) if counts[index] < len(group.responses)]:
            counts[max(divisible, key=lambda index: costs[index] / counts[index])] += 1
    slices, first = [], 0
    for group, count in zip(groups, counts, strict=True):
        for responses in even_slices(len(group.responses), count):
            slices.append(GroupSlice(Group(group.prompt, group.responses[responses]), first + responses.start))
        first += len(group.responses)
    return slices
