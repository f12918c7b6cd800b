"""Resumes sequences that kept their cache between turns, by computing only the tokens that they have gained."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from workers.batch import tail_layout
from workers.buckets import buckets
from workers.liveness import progress
from workers.models.attention.flash_windows import GatheredCall
from workers.models.attention.packed import attend_in_blocks
from workers.models.delta_net.inputs import Recurrence
from workers.models.layouts import LayoutMaker, true_spans
from workers.models.packing import DecoderInput
from workers.rollout.native.kv_cache import PagedCache, slots_in
from workers.rollout.native.model import InferenceModel
from workers.rollout.native.recurrent_cache import ExtensionRecurrence, RecurrentCache
from workers.rollout.native.sequences import GroupState, SequenceState
from workers.upload import upload

Resumed = tuple[GroupState, SequenceState]

# A pass copies the keys and values that it reads. So many of those take about the memory of one new token.
_CACHED_PER_NEW_TOKEN = 8


@dataclass(frozen=True)
class Context:
    """The tokens that one sequence's new tokens attend to. The new ones are the last of them."""

    slots: Tensor  # [tokens]: where they lie in the cache
    new_tokens: int
    images: Sequence[range]  # The spans of new tokens in which a token also sees the later ones.


@dataclass(frozen=True)
class FlashCalls:
    """The kernel calls for some contexts, by sliding window. Those for the images replace the others' results."""

    causal: Mapping[int | None, GatheredCall]
    images: Mapping[int | None, GatheredCall]

    @classmethod
    def of(cls, contexts: Sequence[Context], windows: Mapping[int, int]) -> Self:
        causal, images, start = [], [], 0
        for context in contexts:
            queries, cached = torch.arange(start, start + context.new_tokens), len(context.slots) - context.new_tokens
            causal.append((queries, context.slots))
            images += [
                (queries[own.start - cached : own.stop - cached], context.slots[: own.stop]) for own in context.images
            ]
            start += context.new_tokens
        sizes = {None, *windows.values()}
        return cls(
            {window: GatheredCall.of(causal, is_causal=True, window=window) for window in sizes},
            {window: GatheredCall.of(images, is_causal=False, window=window) for window in sizes if images},
        )


@dataclass(frozen=True)
class ExtensionLayout:
    """An `AttentionLayout` that stores the new tokens' keys and values, and attends to each sequence's cache."""

    cache: PagedCache
    slots: Tensor  # [new tokens]
    contexts: Sequence[Context] | FlashCalls
    windows: Mapping[int, int]
    recurrence: Recurrence | None

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self.cache.write(layer, self.slots, key, value)
        states, window = self.cache.layers[layer], self.windows.get(layer)
        if isinstance(self.contexts, FlashCalls):
            keys, values = states.unbind(1)
            output = self.contexts.causal[window].attend(query, keys, values, scale)
            if images := self.contexts.images.get(window):
                output.index_copy_(0, images.queries, images.attend(query, keys, values, scale))
            return output
        outputs, queries = [], query.split([context.new_tokens for context in self.contexts])
        for context, own in zip(self.contexts, queries, strict=True):
            keys, values = states.index_select(0, context.slots).permute(1, 2, 0, 3).split(1)
            attended = attend_in_blocks(own.transpose(0, 1)[None], keys, values, scale, window, context.images)
            outputs.append(attended[0].transpose(0, 1))
        return torch.cat(outputs)


def extend(
    model: InferenceModel, cache: PagedCache, states: RecurrentCache | None, resumed: Sequence[Resumed], max_tokens: int
) -> None:
    """Fills the sequences' pages and states up to their last token, in passes of about `max_tokens` tokens."""
    sizes = {
        (group, own): len(own.tokens) - own.cached + (len(group.prompt) + own.cached) // _CACHED_PER_NEW_TOKEN
        for group, own in resumed
    }
    for batch in buckets(sizes, max_tokens):
        _run(model, cache, states, batch)
        progress.tick()


def _new_tokens(model: InferenceModel, group: GroupState, sequence: SequenceState) -> DecoderInput:
    """Returns the tokens that the cache lacks, but for the last, which decoding feeds."""
    images, first = sequence.request.tail_images, sequence.cached - 1  # Counted from the prompt's end.
    image_mask, positions = tail_layout(group.prompt, images, len(sequence.tokens) - 2)
    inputs, cached_image_tokens = images.inputs if images else (), int(image_mask[:first].sum())
    ends = itertools.accumulate(model.family.tokens_in(image.grid) for image in inputs)
    return DecoderInput(
        token_ids=torch.tensor(sequence.tokens[sequence.cached : -1]),
        positions=positions[:, first:],
        image_indices=image_mask[first:].nonzero()[:, 0],
        images=tuple(image for image, end in zip(inputs, ends, strict=True) if end > cached_image_tokens),
    )


def _context(layouts: LayoutMaker, group: GroupState, sequence: SequenceState, new: DecoderInput) -> Context:
    parts = slots_in(group.pages, group.shared_tokens), slots_in(sequence.pages, len(sequence.tokens) - 1)
    slots, count = torch.from_numpy(np.concatenate(parts)), len(new.token_ids)
    is_image = torch.zeros(count, dtype=torch.bool).index_fill_(0, new.image_indices, True)
    images = true_spans(is_image, len(slots) - count) if layouts.decoder.has_bidirectional_images else []
    return Context(slots, count, images)


def _run(model: InferenceModel, cache: PagedCache, states: RecurrentCache | None, batch: list[Resumed]) -> None:
    layouts, sequences = model.packed.layouts, [sequence for _, sequence in batch]
    parts = [_new_tokens(model, *resumed) for resumed in batch]
    contexts = [_context(layouts, *resumed, part) for resumed, part in zip(batch, parts, strict=True)]
    lengths, windows = [context.new_tokens for context in contexts], layouts.decoder.windows
    starts = itertools.accumulate(lengths, initial=0)
    on_host = (
        DecoderInput(
            torch.cat([part.token_ids for part in parts]),
            torch.cat([part.positions for part in parts], dim=1),
            torch.cat([part.image_indices + start for part, start in zip(parts, starts, strict=False)]),
            tuple(image for part in parts for image in part.images),
        ),
        torch.cat([context.slots[-context.new_tokens :] for context in contexts]),
        FlashCalls.of(contexts, windows) if layouts.uses_flash else contexts,
        layouts.recurrence([(length, ()) for length in lengths]).after_earlier_inputs() if states else None,
        torch.tensor([states.rows[sequence] for sequence in sequences]) if states else None,
    )
    inputs, slots, attended, packed, rows = upload(on_host, model.device.kind)
    layout = ExtensionLayout(cache, slots, attended, windows, None)
    if states:
        assert packed is not None and rows is not None
        saved = [sequence.states for sequence in sequences]
        layout = replace(layout, recurrence=ExtensionRecurrence(packed, states, rows, saved))
    _, experts = model.run(inputs, layout)
    if experts is not None:
        for sequence, own in zip(sequences, model.device.to_host([experts])[0].split(lengths), strict=True):
            sequence.experts.append(own.clone())
    for sequence in sequences:
        sequence.cached, sequence.states = 0, {}
