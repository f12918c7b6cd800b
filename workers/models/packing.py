"""Packs groups into one sequence without padding, as `[prompt, response 1, ..., response n]` for each."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from workers.batch import Group, VisionInput, tail_layout
from workers.models.attention.packed import AttentionLayout
from workers.models.families import Family
from workers.models.layouts import LayoutMaker
from workers.models.routing import FREE
from workers.upload import upload


@dataclass(frozen=True)
class DecoderInput:
    """The tokens and images of a packed sequence, or of one rank's shard of it."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [axes, tokens]
    image_indices: Tensor  # [image tokens]: where they are among the tokens. It is not read if there are no images.
    images: tuple[VisionInput, ...]  # In the order in which they appear.
    # The range of the images' tokens that `image_indices` covers. It is set if the sequence is a shard.
    image_tokens: range | None = None
    experts: Tensor | None = None  # uint8 [tokens, layers, experts per token], for routing replay
    first_token: int = 0  # Where this shard starts in the whole sequence.

    def shard(self, start: int, length: int, family: Family) -> "DecoderInput":
        """Returns `length` tokens from `start`, padded past the end. An image on a boundary is in both shards.

        Call it on the host, since it reads the tensors.
        """

        def cut(per_token: Tensor, padding: int = 0) -> Tensor:
            part = per_token[..., start : start + length]
            return pad(part, (0, length - part.shape[-1]), value=padding)

        before = self.image_tokens.start if self.image_tokens else 0
        first, last = (before + int((self.image_indices < bound).sum()) for bound in (start, start + length))
        images, skipped, seen = [], 0, 0
        for image in self.images:
            size = family.tokens_in(image.grid)
            if seen + size <= first:
                skipped += size
            elif seen < last and first < last:
                images.append(image)
            seen += size
        return DecoderInput(
            token_ids=cut(self.token_ids),
            positions=cut(self.positions),
            image_indices=self.image_indices[first - before : last - before] - start,
            images=tuple(images),
            image_tokens=range(first - skipped, last - skipped),
            experts=None if self.experts is None else cut(self.experts.movedim(0, -1), FREE).movedim(-1, 0),
            first_token=self.first_token + start,
        )


@dataclass(frozen=True)
class PackedBatch:
    """A micro-batch as the model takes it: one packed sequence, its attention layout and its labels."""

    inputs: DecoderInput
    layout: AttentionLayout
    labels: Tensor  # [sampled tokens]
    predictors: Tensor  # [sampled tokens]: the index of the token whose hidden state predicts each label
    padded_shape: tuple[int, int]  # The number of responses, and the longest one's length.
    padded_indices: Tensor  # [2, sampled tokens]: each label's response, and its place in that

    def by_response(self, per_label: Tensor) -> Tensor:
        """Reshapes [sampled tokens] to [responses, longest], with zeros elsewhere."""
        return per_label.new_zeros(self.padded_shape).index_put(tuple(self.padded_indices), per_label)


def packed_length(group: Group) -> int:
    """Returns a group's length when packed. Each response's last token predicts nothing, so it is left out."""
    return len(group.prompt) + sum(len(response) - 1 for response in group.responses)


def packed_spans(groups: Sequence[Group]) -> list[tuple[range, list[range]]]:
    """Returns where `pack` puts each group's prompt, and the tokens that each of its responses feeds."""
    spans, start = [], 0
    for group in groups:
        lengths = [len(group.prompt), *(len(response) - 1 for response in group.responses)]
        bounds = list(itertools.accumulate(lengths, initial=start))
        prompt, *responses = itertools.starmap(range, itertools.pairwise(bounds))
        spans.append((prompt, responses))
        start = bounds[-1]
    return spans


def pack(groups: Sequence[Group], device: str, layouts: LayoutMaker) -> PackedBatch:
    """Packs groups, and uploads them at once. Each response's positions continue from its prompt's.

    Only sampled tokens become labels, so an observation costs no logits.
    """
    token_ids, positions, image_mask = [], [], []
    experts: list[Tensor] = []
    labels: list[Tensor] = [torch.zeros(0, dtype=torch.long)]  # A prefill has no response.
    predictors = labels.copy()
    filled = 0
    for group in groups:
        prompt = group.prompt
        token_ids.append(prompt.token_ids)
        positions.append(prompt.positions)
        image_mask.append(prompt.image_mask)
        routed = [prompt.experts, *(response.experts for response in group.responses)]
        experts += [routes for routes in routed if routes is not None]
        filled += len(prompt)
        prompt_end = filled - 1
        for response in group.responses:
            fed = len(response) - 1
            labels.append(torch.from_numpy(response.token_ids.astype(np.int64)))
            token_ids.append(labels[-1][:fed])
            own_mask, own_positions = tail_layout(prompt, response.images, fed)
            image_mask.append(own_mask)
            positions.append(own_positions)
            predictors += [torch.tensor([prompt_end]), torch.arange(filled, filled + fed)]
            filled += fed

    responses = [response for group in groups for response in group.responses]
    lengths = list(map(len, responses))
    longest = max(lengths, default=0)
    is_sampled = torch.from_numpy(np.concatenate([np.zeros(0, bool), *(item.loss_mask for item in responses)]))
    inputs = DecoderInput(
        token_ids=torch.cat(token_ids),
        positions=torch.cat(positions, dim=1),
        image_indices=torch.cat(image_mask).nonzero()[:, 0],
        images=tuple(image for group in groups for image in group.images),
        experts=torch.cat(experts) if experts else None,
    )
    packed = PackedBatch(
        inputs=inputs,
        layout=layouts(groups),
        labels=torch.cat(labels)[is_sampled],
        predictors=torch.cat(predictors)[is_sampled],
        padded_shape=(len(lengths), longest),
        padded_indices=(torch.arange(longest) < torch.tensor(lengths)[:, None]).nonzero()[is_sampled].T,
    )
    return upload(packed, device)
