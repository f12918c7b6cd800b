"""Cuts and joins encoded tokens, together with their images and positions."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from workers.batch import Prompt, Response, TailImages
from workers.models.families import Family

EMPTY_RESPONSE = Response(np.zeros(0, np.int32), np.zeros(0, np.float32), np.zeros(0, bool))


def split_prompt(prompt: Prompt, length: int, family: Family) -> tuple[Prompt, Prompt]:
    """Returns the first `length` tokens, which must end in text, and the rest with positions from 0."""
    image_tokens = int(prompt.image_mask[:length].sum())
    ends = itertools.accumulate(family.tokens_in(image.grid) for image in prompt.images)
    count = sum(end <= image_tokens for end in ends)

    def part(tokens: slice, images: slice, start: int) -> Prompt:
        token_ids, image_mask = prompt.token_ids[tokens].clone(), prompt.image_mask[tokens].clone()
        return Prompt(prompt.row, token_ids, image_mask, prompt.positions[:, tokens] - start, prompt.images[images])

    head = part(slice(length), slice(count), 0)
    return head, part(slice(length, None), slice(count, None), head.next_position)


def common_length(prompts: Sequence[Prompt], at_most: int, family: Family) -> int:
    """Returns how many leading tokens all prompts share, images included. The last of those is text."""
    first, length = prompts[0], min(at_most, *map(len, prompts))
    image_tokens = first.image_mask.nonzero()[:, 0].tolist()
    starts = itertools.accumulate((family.tokens_in(image.grid) for image in first.images), initial=0)
    for number, (image, start) in enumerate(zip(first.images, starts, strict=False)):
        if any([own.key for own in other.images[number : number + 1]] != [image.key] for other in prompts):
            length = min(length, image_tokens[start])
    for other in prompts:
        length = int((first.token_ids[:length] == other.token_ids[:length]).cumprod(0).sum())
    while length and first.image_mask[length - 1]:
        length -= 1
    return length


def with_sampled(response: Response, sampled: Response) -> Response:
    """Appends what an engine generated. Earlier tokens keep the experts with which they were first computed."""
    if response is EMPTY_RESPONSE:
        return sampled
    experts = sampled.experts
    if experts is not None and response.experts is not None:
        experts = torch.cat([response.experts, experts[len(response.experts) :]])
    return replace(_joined(response, sampled), truncated=sampled.truncated, experts=experts)


def with_inserted(response: Response, observation: Prompt) -> Response:
    """Appends an observation whole, with its images."""
    count = len(observation)
    inserted = Response(observation.token_ids.int().numpy(), np.zeros(count, np.float32), np.zeros(count, bool))
    if not observation.images:
        return _joined(response, inserted)
    earlier = response.images
    if not earlier:
        earlier = TailImages((), np.zeros(0, bool), np.zeros((len(observation.positions), 0), np.int64))
    shift = response.images.shift if response.images else 0
    text = np.arange(len(earlier.mask), len(response)) + shift
    positions = earlier.positions, np.tile(text, (len(earlier.positions), 1))
    images = TailImages(
        earlier.inputs + observation.images,
        np.concatenate([earlier.mask, np.zeros(len(text), bool), observation.image_mask.numpy()]),
        np.concatenate([*positions, observation.positions.numpy() + len(response) + shift], axis=1),
    )
    return replace(_joined(response, inserted), images=images)


def _joined(first: Response, second: Response) -> Response:
    return replace(
        first,
        token_ids=np.concatenate([first.token_ids, second.token_ids]),
        log_probs=np.concatenate([first.log_probs, second.log_probs]),
        loss_mask=np.concatenate([first.loss_mask, second.loss_mask]),
    )
