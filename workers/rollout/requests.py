"""Turns a prompt into what an engine's process takes, and its answers into responses."""

import numpy as np

from workers.batch import Prompt, Response
from workers.models.families import Family
from workers.rollout.engine import Sampling
from workers.rollout.servers.messages import Answer, Picture, Request


def request_for(prompt: Prompt, sampling: Sampling, family: Family) -> Request:
    slots, pictures, filled = prompt.image_slots.nonzero()[:, 0].tolist(), [], 0
    for image in prompt.images:
        length = family.tokens_in(image.grid)
        pictures.append(Picture(image.key, image.pixels.get(), image.grid, image.time_step, slots[filled], length))
        filled += length
    streams = (np.random.default_rng(sampling.entropy_for(prompt, sample)) for sample in range(sampling.n))
    seeds = [int(stream.integers(2**63)) for stream in streams]
    return Request(prompt.token_ids.tolist(), pictures, prompt.positions.numpy(), seeds, sampling.tokens_after(prompt))


def responses_from(answers: list[Answer], prompt: Prompt, stop_tokens: list[int]) -> tuple[Response, ...]:
    for answer in answers:
        if answer.prompt_length != len(prompt):
            raise ValueError(
                f"The engine counts {answer.prompt_length} tokens in the prompt of row {prompt.row}, and the trainer "
                f"{len(prompt)}. The usual causes: this version of the engine expands image placeholders again, "
                "resizes images itself, or adds a start token; or an entry of engine_kwargs cuts prompts."
            )
    return tuple(Response.sampled(answer.token_ids, answer.log_probs, stop_tokens) for answer in answers)
