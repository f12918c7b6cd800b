"""Packs groups into one row without padding: `[prompt, r1 ... rn]` for each."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from workers.batch import Group, VisionInput
from workers.models.attention.flash import FlashLayout
from workers.models.attention.packed import AttentionLayout, PackedLayout
from workers.models.families import Family
from workers.models.routing import FREE


@dataclass(frozen=True)
class DecoderInput:
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [axes, tokens]
    image_mask: Tensor  # [tokens] bool
    images: tuple[VisionInput, ...]  # In the order of their slots.
    # Those of the images' tokens that fill the slots: fewer than all where a rank has only part of a row.
    image_tokens: range | None = None
    experts: Tensor | None = None  # uint8 [tokens, layers, experts a token], to replay
    first_token: int = 0  # Where it starts in the whole row.

    def stretch(self, start: int, length: int, family: Family) -> "DecoderInput":
        """Padded past the end. An image across a boundary passes the tower on both sides, and each keeps its own."""

        def own(per_token: Tensor, padding: int = 0) -> Tensor:
            part = per_token[..., start : start + length]
            return pad(part, (0, length - part.shape[-1]), value=padding)

        before = self.image_tokens.start if self.image_tokens else 0
        first, last = (before + int(self.image_mask[:bound].sum()) for bound in (start, start + length))
        images, skipped, seen = [], 0, 0
        for image in self.images:
            size = family.tokens_in(image.grid)
            if seen + size <= first:
                skipped += size
            elif seen < last and first < last:
                images.append(image)
            seen += size
        return DecoderInput(
            token_ids=own(self.token_ids),
            positions=own(self.positions),
            image_mask=own(self.image_mask),
            images=tuple(images),
            image_tokens=range(first - skipped, last - skipped),
            experts=None if self.experts is None else own(self.experts.movedim(0, -1), FREE).movedim(-1, 0),
            first_token=self.first_token + start,
        )


@dataclass(frozen=True)
class PackedBatch:
    inputs: DecoderInput
    layout: AttentionLayout
    labels: Tensor  # [response tokens]
    predictors: Tensor  # [response tokens]: the row's token whose hidden state predicts each label
    in_response: Tensor  # [responses, longest] bool

    def by_response(self, per_label: Tensor) -> Tensor:
        """[response tokens] -> [responses, longest], zero past each response's end."""
        return per_label.new_zeros(self.in_response.shape).masked_scatter(self.in_response, per_label)


def packed_length(group: Group) -> int:
    """A response's last token predicts nothing, so it is never fed."""
    return len(group.prompt) + sum(len(response) - 1 for response in group.responses)


def pack(groups: Sequence[Group], device: str, flash: bool = False) -> PackedBatch:
    token_ids, positions, image_mask = [], [], []
    experts: list[Tensor] = []
    labels: list[int] = []
    predictors: list[int] = []
    filled = 0
    for group in groups:
        prompt = group.prompt
        token_ids.append(prompt.token_ids)
        positions.append(prompt.positions)
        image_mask.append(prompt.image_mask)
        routed = [prompt.experts, *(response.experts for response in group.responses)]
        experts += [own for own in routed if own is not None]
        filled += len(prompt)
        prompt_end, start = filled - 1, prompt.next_position
        for response in group.responses:
            fed = len(response) - 1
            token_ids.append(torch.tensor(response.token_ids[:fed], dtype=torch.long))
            positions.append(torch.arange(start, start + fed).expand(len(prompt.positions), -1))
            # A sampled placeholder is an ordinary token.
            image_mask.append(torch.zeros(fed, dtype=torch.bool))
            labels += response.token_ids
            predictors += [prompt_end, *range(filled, filled + fed)]
            filled += fed

    runs = [(len(group.prompt), [len(response) - 1 for response in group.responses]) for group in groups]
    lengths = [len(response) for group in groups for response in group.responses]
    inputs = DecoderInput(
        token_ids=torch.cat(token_ids).to(device),
        positions=torch.cat(positions, dim=1).to(device),
        image_mask=torch.cat(image_mask).to(device),
        images=tuple(image for group in groups for image in group.prompt.images),
        experts=torch.cat(experts).to(device) if experts else None,
    )
    return PackedBatch(
        inputs=inputs,
        layout=FlashLayout.of(runs, device) if flash else PackedLayout.of(runs, device),
        labels=torch.tensor(labels, dtype=torch.long, device=device),
        predictors=torch.tensor(predictors, dtype=torch.long, device=device),
        in_response=(torch.arange(max(lengths, default=0)) < torch.tensor(lengths)[:, None]).to(device),
    )
