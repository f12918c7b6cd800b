"""Converts prompts to requests for an engine's process, and its completions to responses."""

import numpy as np
import torch
from torch import Tensor

from workers.batch import GenerationOutput, Prompt, Response
from workers.models.families import Family
from workers.rollout.engine import SamplingParams
from workers.rollout.servers.messages import Completion, GenerateRequest, ImageItem


def request_for(prompt: Prompt, sampling: SamplingParams, family: Family, engine: str) -> GenerateRequest:
    """Builds the request for one group. `engine` is "vllm" or "sglang"."""
    described = family.engine_prompt(engine, prompt)
    image_token_indices, images, filled = prompt.image_mask.nonzero()[:, 0].tolist(), [], 0
    for image, inputs in zip(prompt.images, described.images, strict=True):
        start, length = image_token_indices[filled], family.tokens_in(image.grid)
        images.append(ImageItem(image.key, image.normalization, inputs, start, length))
        filled += length
    generators = (np.random.default_rng(sampling.seed_for(prompt, sample)) for sample in range(sampling.n))
    seeds = [int(generator.integers(2**63)) for generator in generators]
    return GenerateRequest(described.token_ids, images, described.positions, seeds, sampling.tokens_after(prompt))


def responses_from(completions: list[Completion], prompt: Prompt, stop_tokens: list[int]) -> GenerationOutput:
    """Converts one group's completions, and checks that the engine counted the prompt's tokens as the trainer did."""
    for completion in completions:
        if completion.prompt_length != len(prompt):
            raise ValueError(
                f"The engine counts {completion.prompt_length} tokens in the prompt of row {prompt.row}, and the "
                f"trainer {len(prompt)}. The usual causes: this version of the engine expands image placeholders "
                "again, resizes images itself, or adds a start token; or an entry of engine_kwargs cuts prompts."
            )
    responses = (
        Response.sampled(
            completion.token_ids, completion.log_probs, stop_tokens, _experts(completion, slice(len(prompt), None))
        )
        for completion in completions
    )
    return GenerationOutput(tuple(responses), _experts(completions[0], slice(len(prompt))))


def _experts(completion: Completion, tokens: slice) -> Tensor | None:
    """Returns the experts that the engine reported for these tokens, as uint8 [tokens, layers, experts per token]."""
    if completion.experts is None:
        return None
    if len(completion.experts) != (fed := completion.prompt_length + len(completion.token_ids) - 1):
        raise ValueError(f"The engine reports experts for {len(completion.experts)} of {fed} tokens.")
    return torch.tensor(completion.experts[tokens], dtype=torch.uint8)
