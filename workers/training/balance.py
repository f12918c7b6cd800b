"""Deals a pass's groups to the data-parallel ranks, so that they finish together and meet in every collective."""

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from workers.batch import Group, Prompt, Response
from workers.buckets import even_slices
from workers.models.families import Family
from workers.models.packing import packed_length
from workers.training.micro_batches import MicroBatchLimit, micro_batches

# A layer does about 24 x hidden^2 operations a token and 4 x hidden a pair of tokens. This is at hidden 4096.
PAIRS_PER_TOKEN = 6 * 4096


@dataclass(frozen=True)
class MicroBatch:
    groups: list[Group]  # Empty on a rank that has run out, and only keeps the others company.
    responses: list[int]  # Where each stands among the pass's responses.
    any_rank_has_images: bool  # In the micro-batch that it runs at the same time.


@dataclass(frozen=True)
class GroupSlice:
    """Some responses of a group, with its prompt."""

    group: Group
    first: int  # Where its first response stands among the pass's.


def dummy_group(family: Family) -> Group:
    """What a rank computes when it has run out."""
    token_ids = torch.zeros(1, dtype=torch.long)
    no_slots = token_ids.bool()
    prompt = Prompt(0, token_ids, no_slots, family.positions(no_slots, []), images=())
    return Group(prompt, (Response([0], [0.0], [False]),))


def cost(group: Group) -> float:
    """In tokens, with attention converted to them."""
    prompt = len(group.prompt)
    pairs = prompt**2 / 2 + sum(len(response) * (prompt + len(response) / 2) for response in group.responses)
    return packed_length(group) + pairs / PAIRS_PER_TOKEN


def dispatch(groups: Sequence[Group], ranks: int, limit: MicroBatchLimit, share_prefix: bool) -> list[list[MicroBatch]]:
    """Each rank's micro-batches. All have equally many."""
    parts = split_for(groups, ranks)
    shares = [[parts[index] for index in share] for share in balance([cost(part.group) for part in parts], ranks)]
    cut = [micro_batches([part.group for part in share], limit, share_prefix) for share in shares]
    places = [
        iter([part.first + offset for part in share for offset in range(len(part.group.responses))]) for share in shares
    ]
    dispatched: list[list[MicroBatch]] = [[] for _ in range(ranks)]
    for together in itertools.zip_longest(*cut, fillvalue=[]):
        has_images = any(group.prompt.images for batch in together for group in batch)
        for own, batch, remaining in zip(dispatched, together, places, strict=True):
            own.append(MicroBatch(batch, [next(remaining) for group in batch for _ in group.responses], has_images))
    return dispatched


def balance(costs: Sequence[float], ranks: int) -> list[list[int]]:
    """Each rank's items, in their own order. The costliest goes first, each to the rank that has least."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, rank = loads[0]
        shares[rank].append(index)
        heapq.heapreplace(loads, (load + costs[index], rank))
    return list(map(sorted, shares))


def split_for(groups: Sequence[Group], ranks: int) -> list[GroupSlice]:
    """Groups stay whole unless a rank would go without: each further part computes the prompt again."""
    pieces = [1] * len(groups)
    for _ in range(ranks - len(groups)):
        if divisible := [index for index, group in enumerate(groups) if pieces[index] < len(group.responses)]:
            pieces[max(divisible, key=lambda index: cost(groups[index]) / pieces[index])] += 1
    parts, first = [], 0
    for group, count in zip(groups, pieces, strict=True):
        for own in even_slices(len(group.responses), count):
            parts.append(GroupSlice(Group(group.prompt, group.responses[own]), first + own.start))
        first += len(group.responses)
    return parts
