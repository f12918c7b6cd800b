"""Converts requests to messages for an engine's process, and its completions to results."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from workers.batch import Prompt, Response, tail_layout
from workers.models.families import Family
from workers.rollout.requests import GroupRequest, Request, RequestResult
from workers.rollout.servers.ipc_bucket import IpcBucket
from workers.rollout.servers.messages import Completion, GenerateRequest, ImageItem, ResponseRequest, SamplingOptions
from workers.rollout.stop_strings import StopStrings


def seed_of(request: Request) -> int:
    """Returns the engine's seed for a request. With a tail it is another, so that no random number is used twice."""
    spawn_key = (len(request.tail),) if len(request.tail) else ()
    return int(np.random.default_rng(np.random.SeedSequence(request.seed, spawn_key=spawn_key)).integers(2**63))


def split_by_images(group: GroupRequest) -> Iterator[GroupRequest]:
    """Yields the group in parts whose requests have the same images, since a message has one set of those."""
    if plain := tuple(request for request in group.requests if not request.tail_images):
        yield replace(group, requests=plain)
    yield from (replace(group, requests=(request,)) for request in group.requests if request.tail_images)


def prompt_with_images(group: GroupRequest) -> Prompt:
    """Returns the prompt of a part from `split_by_images`, followed by as much of a tail as has images."""
    prompt, request = group.prompt, group.requests[0]
    if not (images := request.tail_images):
        return prompt
    image_mask, positions = tail_layout(prompt, images, len(images.mask))
    return replace(
        prompt,
        token_ids=torch.cat([prompt.token_ids, torch.tensor(request.tail[: len(images.mask)])]),
        image_mask=torch.cat([prompt.image_mask, image_mask]),
        positions=torch.cat([prompt.positions, positions], dim=1),
        images=prompt.images + images.inputs,
    )


def message_for(
    group: GroupRequest,
    pixels: IpcBucket | None,
    family: Family,
    engine: str,
    model_stops: Sequence[int],
    stop_strings: StopStrings | None = None,
) -> GenerateRequest:
    """Builds the message for a part from `split_by_images`. `engine` is "vllm" or "sglang"."""
    prompt, distribution = prompt_with_images(group), group.distribution
    described = family.engine_prompt(engine, prompt)
    image_token_indices, images, filled = prompt.image_mask.nonzero()[:, 0].tolist(), [], 0
    for image, inputs in zip(prompt.images, described.images, strict=True):
        start, length = image_token_indices[filled], family.tokens_in(image.grid)
        images.append(ImageItem(image.key, image.normalization, inputs, start, length))
        filled += length
    responses = [
        ResponseRequest(
            request.id,
            seed_of(request),
            request.max_tokens,
            list(model_stops if request.stop_tokens is None else request.stop_tokens),
            request.tail[len(prompt) - len(group.prompt) :].tolist(),
            stop_strings.strings if stop_strings and request.stop_tokens is None else [],
        )
        for request in group.requests
    ]
    positions = described.positions
    if any(len(request.tail) for request in group.requests):  # SGLang would take a placeholder in a tail for an image.
        positions = prompt.positions.tolist()
    options = SamplingOptions(
        distribution.temperature,
        distribution.top_k,
        distribution.top_p,
        distribution.repetition_penalty,
        distribution.min_p,
    )
    return GenerateRequest(described.token_ids, images, pixels, positions, options, responses)


def empty_result(request_id: int) -> RequestResult:
    """Returns the result of a request that was aborted before its first token."""
    response = Response(np.zeros(0, np.int32), np.zeros(0, np.float32), np.zeros(0, bool))
    return RequestResult(request_id, response, aborted=True)


@dataclass
class RunningGroup:
    """A group that the engine's process has been given."""

    prompt: Prompt
    requests: dict[int, ResponseRequest]  # By id.
    joined_tokens: int = 0  # How much of a tail the message has in its prompt.
    stop_strings: StopStrings | None = None
    turns: dict[int, np.ndarray] = field(default_factory=dict)  # By id: the tokens of the tail's last turn.
    prompt_experts: Tensor | None = None  # The results share one tensor, which is then pickled once.

    def result(self, completion: Completion) -> RequestResult:
        """Converts a completion, and checks that the engine counted the prompt's tokens as the trainer did."""
        if not completion.token_ids:
            return empty_result(completion.id)
        prompt, request = self.prompt, self.requests[completion.id]
        if (counted := completion.input_length - len(request.tail) - self.joined_tokens) != len(prompt):
            raise ValueError(
                f"The engine counts {counted} tokens in the prompt of row {prompt.row}, and the "
                f"trainer {len(prompt)}. The usual causes: this version of the engine expands image placeholders "
                "again, resizes images itself, or adds a start token; or an entry of engine_kwargs cuts prompts."
            )
        has_stop_string = False
        if self.stop_strings and request.stop_strings:
            # The engine has looked only in the new tokens, and a string may have begun in the tail.
            end = self.stop_strings.end_in(completion.token_ids, self.turns[completion.id][::-1])
            stopped_early = not completion.aborted and len(completion.token_ids) < request.max_tokens
            completion, has_stop_string = _cut(completion, end) if end else completion, bool(end) or stopped_early
        if self.prompt_experts is None:
            self.prompt_experts = _experts(completion, slice(len(prompt)))
        experts = _experts(completion, slice(len(prompt), None))
        response = Response.sampled(completion.token_ids, completion.log_probs, request.stop_tokens, experts)
        if has_stop_string:
            response = replace(response, truncated=False)
        # The token that was under way at an abort may have been the last one anyway.
        is_aborted = completion.aborted and response.truncated and len(response) < request.max_tokens
        if is_aborted:
            response = replace(response, truncated=False)
        return RequestResult(completion.id, response, is_aborted, self.prompt_experts)


def _cut(completion: Completion, count: int) -> Completion:
    """Keeps only the first `count` new tokens."""
    experts, dropped = completion.experts, len(completion.token_ids) - count
    return replace(
        completion,
        token_ids=completion.token_ids[:count],
        log_probs=completion.log_probs[:count],
        experts=None if experts is None else experts[: len(experts) - dropped],
    )


def _experts(completion: Completion, tokens: slice) -> Tensor | None:
    """Returns the experts that the engine reported for these tokens, as uint8 [tokens, layers, experts per token]."""
    if completion.experts is None:
        return None
    if len(completion.experts) != (fed := completion.input_length + len(completion.token_ids) - 1):
        raise ValueError(f"The engine reports experts for {len(completion.experts)} of {fed} tokens.")
    return torch.tensor(completion.experts[tokens], dtype=torch.uint8)
