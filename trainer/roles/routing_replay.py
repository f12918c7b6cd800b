"""Puts the experts that a pass chose back on its prompts and responses."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from workers.batch import Group
from workers.models.packing import packed_length
from workers.models.routing import FREE, Routes
from workers.training.balance import MicroBatch


def with_routes(
    groups: list[Group], dispatched: Sequence[Sequence[MicroBatch]], routes: Sequence[Sequence[Routes]], layers: int
) -> list[Group]:
    """`dealt` and `routes` are by rank. A prompt that was computed more than once keeps its first response's."""
    rows: dict[int, tuple[MicroBatch, list[Routes]]] = {}
    for batches, of_rank in zip(dispatched, routes, strict=True):
        for batch, seen in zip(batches, of_rank, strict=True):
            if batch.groups:
                rows.setdefault(batch.responses[0], (batch, []))[1].append(seen)
    by_response: dict[int, tuple[Tensor, Tensor]] = {}  # Its prompt's experts, and its own.
    for batch, seen_by_ranks in rows.values():
        places = iter(batch.responses)
        row = _whole_row(seen_by_ranks, sum(map(packed_length, batch.groups)), layers)
        for group, own in zip(batch.groups, row.split(list(map(packed_length, batch.groups))), strict=True):
            prompt, *responses = own.split([len(group.prompt), *(len(response) - 1 for response in group.responses)])
            # Copied: a view would be sent with all of the memory behind it.
            by_response |= {next(places): (prompt, response.clone()) for response in responses}
    remaining, routed = iter(sorted(by_response)), []
    for group in groups:
        found = [by_response[next(remaining)] for _ in group.responses]
        paired = zip(group.responses, found, strict=True)
        routed_responses = tuple(replace(response, experts=own) for response, (_, own) in paired)
        routed.append(Group(replace(group.prompt, experts=found[0][0].clone()), routed_responses))
    return routed


def without_routes(group: Group) -> Group:
    if group.prompt.experts is None:
        return group
    return Group(replace(group.prompt, experts=None), tuple(replace(own, experts=None) for own in group.responses))


def _whole_row(seen_by_ranks: list[Routes], tokens: int, layers: int) -> Tensor:
    per_token = next(experts for seen in seen_by_ranks for experts in seen.by_layer.values()).shape[1]
    row = torch.full((tokens, layers, per_token), FREE, dtype=torch.uint8)
    for seen in seen_by_ranks:
        for layer, experts in seen.by_layer.items():
            own = row[seen.first_token : seen.first_token + len(experts), layer]
            own.copy_(experts[: len(own)])
    return row
