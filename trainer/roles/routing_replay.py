"""Routing replay (R2): attaches the experts that a forward pass chose to the prompts and responses."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from workers.batch import Group
from workers.models.packing import packed_length
from workers.models.routing import FREE, Routes
from workers.training.balance import MicroBatch


def with_routes(
    groups: list[Group], dispatched: Sequence[Sequence[MicroBatch]], routes: Sequence[Sequence[Routes]]
) -> list[Group]:
    """Returns the groups with the recorded experts. `dispatched` and `routes` are indexed by rank and micro-batch.

    A prompt that was computed more than once gets the experts of the pass that had its first response.
    """
    # Several ranks may each report some tokens or layers of one micro-batch, which its first response identifies.
    reports: dict[int, tuple[MicroBatch, list[Routes]]] = {}
    for batches, rank_routes in zip(dispatched, routes, strict=True):
        for batch, report in zip(batches, rank_routes, strict=True):
            if batch.groups:
                reports.setdefault(batch.responses[0], (batch, []))[1].append(report)

    prompt_experts: dict[int, Tensor] = {}  # Both are keyed by the response's index in the batch.
    response_experts: dict[int, Tensor] = {}
    for batch, batch_reports in reports.values():
        indices, lengths = iter(batch.responses), list(map(packed_length, batch.groups))
        for group, experts in zip(batch.groups, _join(batch_reports, sum(lengths)).split(lengths), strict=True):
            prompt, *responses = experts.split([len(group.prompt), *(len(item) - 1 for item in group.responses)])
            for response in responses:
                index = next(indices)
                prompt_experts[index], response_experts[index] = prompt, response

    routed, first = [], 0
    for group in groups:
        # They are cloned, because a view would be pickled with all of the memory behind it.
        routed_responses = tuple(
            replace(response, experts=response_experts[index].clone())
            for index, response in enumerate(group.responses, first)
        )
        routed.append(Group(replace(group.prompt, experts=prompt_experts[first].clone()), routed_responses))
        first += len(group.responses)
    return routed


def _join(reports: list[Routes], tokens: int) -> Tensor:
    """Joins the ranks' reports on one micro-batch into uint8 [tokens, layers, experts per token]."""
    per_token = next(experts for report in reports for experts in report.by_layer.values()).shape[1]
    layers = 1 + max(layer for report in reports for layer in report.by_layer)
    joined = torch.full((tokens, layers, per_token), FREE, dtype=torch.uint8)
    for report in reports:
        for layer, experts in report.by_layer.items():
            target = joined[report.first_token : report.first_token + len(experts), layer]
            target.copy_(experts[: len(target)])
    return joined
