"""Turns a prompt into what an engine's process takes, and its answers into responses."""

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
    streams = (np.random.default_rng(sampling.seed_for(prompt, sample)) for sample in range(sampling.n))
    seeds = [int(stream.integers(2**63)) for stream in streams]
    return GenerateRequest(described.token_ids, images, described.positions, seeds, sampling.tokens_after(prompt))


def responses_from(answers: list[Completion], prompt: Prompt, stop_tokens: list[int]) -> GenerationOutput:
    for answer in answers:
        if answer.prompt_length != len(prompt):
            raise ValueError(
                f"The engine counts {answer.prompt_length} tokens in the prompt of row {prompt.row}, and the trainer "
                f"{len(prompt)}. The usual causes: this version of the engine expands image placeholders again, "
                "resizes images itself, or adds a start token; or an entry of engine_kwargs cuts prompts."
            )
    responses = (
        Response.sampled(own.token_ids, own.log_probs, stop_tokens, _experts(own, slice(len(prompt), None)))
        for own in answers
    )
    return GenerationOutput(tuple(responses), _experts(answers[0], slice(len(prompt))))


def _experts(answer: Completion, tokens: slice) -> Tensor | None:
    if answer.experts is None:
        return None
    if len(answer.experts) != (fed := answer.prompt_length + len(answer.token_ids) - 1):
        raise ValueError(f"The engine reports experts for {len(answer.experts)} of {fed} tokens.")
    return torch.tensor(answer.experts[tokens], dtype=torch.uint8)
