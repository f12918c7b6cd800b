"""Samples each response's next token. A response's random numbers do not depend on the rest of the batch."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from workers.batch import Prompt
from workers.device import HARDWARE
from workers.rollout.engine import SamplingParams

BLOCK = 128  # It divides the size of every published vocabulary.


class Sampler:
    """Applies the repetition penalty, temperature, top-k and top-p, and samples from the result."""

    def __init__(self, requests: Sequence[tuple[Prompt, int]], sampling: SamplingParams, device: str) -> None:
        """Draws all random numbers in advance. `requests` has each response's prompt, and its index in the group."""
        self.sampling = sampling
        self.prompts = [prompt for prompt, _ in requests]
        generators = (np.random.default_rng(sampling.seed_for(*request)) for request in requests)
        draws = torch.from_numpy(np.stack([generator.random(sampling.max_tokens) for generator in generators]))
        widest = HARDWARE[device].widest_float
        self.draws = draws.clamp(max=1 - torch.finfo(widest).eps).to(device, widest)  # [responses, max tokens]
        self.seen: Tensor | None = None  # [responses, vocabulary] bool

    def sample(self, logits: Tensor, responses: Tensor, position: int) -> tuple[Tensor, Tensor]:
        """Returns the sampled tokens and their log-probs, each [running].

        `logits` is [running, vocabulary], `responses` has the running responses' indices, and `position` is the new
        token's index within its response.
        """
        logits = logits.float()
        if not logits.sum().isfinite():
            raise FloatingPointError("The model gave non-finite logits. Check the checkpoint, or lower the rate.")
        if self.sampling.repetition_penalty != 1:
            logits = self._penalise(logits, responses)
        if self.sampling.temperature == 0:
            tokens, log_probs = logits.argmax(dim=-1), logits.new_zeros(len(logits))
        else:
            probabilities = self._truncate(logits / self.sampling.temperature).softmax(dim=-1)
            tokens = _pick(probabilities, self.draws[responses, position, None])
            log_probs = probabilities.gather(1, tokens[:, None])[:, 0].log()
        if self.seen is not None:
            self.seen[responses, tokens] = True
        return tokens, log_probs

    def _penalise(self, logits: Tensor, responses: Tensor) -> Tensor:
        if self.seen is None:
            self.seen = logits.new_zeros((len(self.prompts), logits.shape[1]), dtype=torch.bool)
            for seen, prompt in zip(self.seen, self.prompts, strict=True):
                seen[prompt.token_ids] = True
        penalty = self.sampling.repetition_penalty
        return torch.where(self.seen[responses], torch.where(logits > 0, logits / penalty, logits * penalty), logits)

    def _truncate(self, logits: Tensor) -> Tensor:
        """Masks the logits outside top-k, and then those outside top-p."""
        if 0 < self.sampling.top_k < logits.shape[1]:
            lowest_kept = logits.topk(self.sampling.top_k).values[:, -1:]
            logits = logits.masked_fill(logits < lowest_kept, -math.inf)
        if self.sampling.top_p < 1:
            ranked, order = logits.softmax(dim=-1).sort(descending=True)
            beyond = ranked.cumsum(dim=-1) - ranked >= self.sampling.top_p
            logits = logits.masked_fill(beyond.scatter(1, order, beyond), -math.inf)
        return logits


def _pick(probabilities: Tensor, draws: Tensor) -> Tensor:
    """Returns the tokens, [running], at the quantiles `draws`, [running, 1], of [running, vocabulary] probabilities.

    It picks a block first and then a token within it, since a cumulative sum over the whole vocabulary is slow.
    """
    blocks = probabilities.unflatten(1, (-1, math.gcd(probabilities.shape[1], BLOCK)))
    masses = blocks.sum(dim=-1)
    # The sum is in the widest dtype, so that rare tokens late in a large vocabulary keep their probability.
    ends = masses.cumsum(dim=-1, dtype=draws.dtype)
    targets = draws * ends[:, -1:]
    block = torch.searchsorted(ends, targets, right=True)
    within = (1 - (ends.gather(1, block) - targets) / masses.gather(1, block)).clamp(
        0, 1 - torch.finfo(draws.dtype).eps
    )
    ends = blocks.take_along_dim(block[:, :, None], dim=1)[:, 0].cumsum(dim=-1, dtype=draws.dtype)
    return (block * blocks.shape[2] + torch.searchsorted(ends, within * ends[:, -1:], right=True))[:, 0]
