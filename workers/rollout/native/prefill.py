"""Computes the keys and values of groups that start, or that return after they were preempted."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from workers.batch import Group, Response
from workers.buckets import buckets
from workers.liveness import progress
from workers.models.delta_net.packed import PackedRecurrence
from workers.models.packing import pack, packed_length, packed_spans
from workers.rollout.native.kv_cache import PagedCache, PrefillLayout, slots_in
from workers.rollout.native.model import InferenceModel
from workers.rollout.native.recurrent_cache import PrefillRecurrence, RecurrentCache
from workers.rollout.native.sequences import GroupState
from workers.upload import upload


def prefill(
    model: InferenceModel,
    cache: PagedCache,
    states: RecurrentCache | None,
    groups: Sequence[GroupState],
    max_tokens: int,
) -> None:
    """Fills the groups' pages and states, in passes of about `max_tokens` tokens. A longer group has its own pass."""
    to_pack = {group: _as_group(group) for group in groups}
    for batch in buckets({group: packed_length(own) for group, own in to_pack.items()}, max_tokens):
        _run(model, cache, states, batch, [to_pack[group] for group in batch])
        progress.tick()


def _as_group(group: GroupState) -> Group:
    """Returns the prompt with each sequence's tokens so far. Packing leaves out the last, which decoding feeds."""
    responses = (
        replace(Response.sampled(own.tokens[1:], np.zeros(len(own.tokens) - 1), ()), images=own.request.tail_images)
        for own in group.sequences
        if len(own.tokens) > 1
    )
    return Group(group.prompt, tuple(responses))


def _state_sources(groups: list[GroupState], states: RecurrentCache) -> list[torch.Tensor]:
    """Returns the `rows` and `sources` of a `PrefillRecurrence`. A sequence that feeds no token has its prompt's."""
    responses = itertools.count(len(groups))
    pairs = [
        (states.rows[sequence], next(responses) if len(sequence.tokens) > 2 else prompt)
        for prompt, group in enumerate(groups)
        for sequence in group.sequences
    ]
    return list(torch.tensor(pairs).T)


def _run(
    model: InferenceModel,
    cache: PagedCache,
    states: RecurrentCache | None,
    groups: list[GroupState],
    to_pack: list[Group],
) -> None:
    tokens, slots, by_sequence, spans = [], [], {}, packed_spans(to_pack)
    for group, (prompt, responses) in zip(groups, spans, strict=True):
        tokens.append(np.arange(prompt.start, prompt.stop - 1))
        slots.append(slots_in(group.pages, group.shared_tokens))
        begun = (sequence for sequence in group.sequences if len(sequence.tokens) > 1)
        for sequence, response in zip(begun, responses, strict=True):
            by_sequence[sequence] = own = np.array([prompt[-1], *response])
            tokens.append(own)
            slots.append(slots_in(sequence.pages, len(own)))
    stored = [torch.from_numpy(np.concatenate(parts)) for parts in (tokens, slots)]
    stored += _state_sources(groups, states) if states else []
    packed, stored = upload((pack(to_pack, "cpu", model.packed.layouts), stored), model.device.kind)
    storing = None
    if states:
        assert isinstance(packed.layout.recurrence, PackedRecurrence)
        storing = PrefillRecurrence(packed.layout.recurrence, states, *stored[2:])
    _, experts = model.run(packed.inputs, PrefillLayout(packed.layout, cache, stored[0], stored[1], storing))
    if experts is None:
        return
    # After a preemption, the experts with which the tokens were first sampled are the ones to report.
    (experts,) = model.device.to_host([experts])
    for group, (prompt, _) in zip(groups, spans, strict=True):
        if group.prompt_experts is None:
            group.prompt_experts = experts[prompt.start : prompt.stop].clone()
    for sequence, own in by_sequence.items():
        sequence.experts.append(experts[own[sum(map(len, sequence.experts)) :]])
