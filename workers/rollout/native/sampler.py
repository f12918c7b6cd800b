"""Samples each row's next token, with no host sync. A row's random numbers do not depend on the rest of the batch."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from workers.device import HARDWARE, upload_into
from workers.rollout.native.sequences import GroupState
from workers.rollout.requests import Distribution

BLOCK = 128  # It divides the size of every published vocabulary.


class Stages(NamedTuple):
    """The stages of sampling that some row of a batch needs. A stage changes nothing in the other rows."""

    penalty: bool
    top_k: int  # The largest of the rows', or 0.
    top_p: bool
    min_p: bool
    greedy: bool
    random: bool

    @classmethod
    def of(cls, distributions: Sequence[Distribution]) -> Self:
        sampled = [own for own in distributions if own.temperature]
        return cls(
            penalty=any(own.repetition_penalty != 1 for own in distributions),
            top_k=max([0, *(own.top_k for own in sampled)]),
            top_p=any(own.top_p < 1 for own in sampled),
            min_p=any(own.min_p > 0 for own in sampled),
            greedy=len(sampled) < len(distributions),
            random=bool(sampled),
        )


class Sampler:
    """Applies each row's repetition penalty, temperature, top-k, top-p and min-p, and samples from the result.

    Its tensors never move, so that a CUDA graph can read them.
    """

    def __init__(self, max_rows: int, max_passes: int, vocabulary: int, device: str) -> None:
        self.vocabulary = vocabulary
        self.settings = torch.ones(5, max_rows, 1, device=device)  # Penalty, temperature, top-k, top-p and min-p.
        self.draws = torch.zeros(max_passes, max_rows, 1, dtype=HARDWARE[device].widest_float, device=device)
        self.seen: Tensor | None = None  # [max rows, vocabulary] bool. It is made when a penalty is first used.

    def load(self, groups: Sequence[GroupState], passes: int) -> Stages:
        """Takes the rows' settings and their random numbers for the next passes."""
        rows = [(group, sequence) for group in groups for sequence in group.sequences]
        settings, draws = np.ones(self.settings.shape[:2], np.float32), np.zeros((passes, self.draws.shape[1]))
        for row, (group, sequence) in enumerate(rows):
            own, upcoming = group.distribution, sequence.draws[len(sequence.log_probs) :][:passes]
            settings[:, row] = own.repetition_penalty, own.temperature, own.top_k, own.top_p, own.min_p
            draws[: len(upcoming), row] = upcoming
        upload_into(self.settings, settings[:, :, None])
        upload_into(self.draws, draws.clip(max=1 - torch.finfo(self.draws.dtype).eps)[:, :, None])
        stages = Stages.of([group.distribution for group in groups])
        if stages.penalty:
            seen = np.zeros((len(rows), self.vocabulary), bool)
            for own_seen, (group, sequence) in zip(seen, rows, strict=True):
                own_seen[group.prompt.token_ids.numpy()] = own_seen[sequence.tokens] = True
            if self.seen is None:
                self.seen = self.settings.new_zeros((draws.shape[1], self.vocabulary), dtype=torch.bool)
            upload_into(self.seen, seen)
        return stages

    def sample(self, logits: Tensor, fed: Tensor, index: Tensor, stages: Stages) -> tuple[Tensor, Tensor]:
        """Returns the sampled tokens and their log-probs, each [rows]. Non-finite logits give a NaN log-prob.

        `logits` is [rows, vocabulary], `fed` has the tokens that they follow, and `index`, [1], is the pass's index.
        """
        logits, rows = logits.float(), len(logits)
        penalty, temperature, top_k, top_p, min_p = self.settings[:, :rows]
        if stages.penalty and self.seen is not None:
            seen = self.seen[:rows].scatter_(1, fed[:, None], True)
            logits = torch.where(seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)
        if stages.greedy:
            largest, likeliest = logits.max(dim=-1)
            if not stages.random:
                return likeliest, largest - largest
            is_greedy = temperature[:, 0] == 0
            temperature = temperature + is_greedy[:, None]
        logits = logits / temperature
        if stages.top_k:
            largest_k = min(stages.top_k, logits.shape[1])
            lowest_kept = logits.topk(largest_k).values.gather(1, top_k.long().clamp(1, largest_k) - 1)
            logits = logits.masked_fill((logits < lowest_kept) & (top_k > 0), -math.inf)
        if stages.top_p:
            ranked, order = logits.softmax(dim=-1).sort(descending=True)
            beyond = (ranked.cumsum(dim=-1) - ranked >= top_p) & (top_p < 1)
            logits = logits.masked_fill(beyond.scatter(1, order, beyond), -math.inf)
        if stages.min_p:
            logits = logits.masked_fill(logits < logits.amax(dim=-1, keepdim=True) + min_p.log(), -math.inf)
        probabilities = logits.softmax(dim=-1)
        tokens = _pick(probabilities, self.draws.index_select(0, index)[0, :rows])
        log_probs = probabilities.gather(1, tokens[:, None])[:, 0].log()
        if stages.greedy:
            return torch.where(is_greedy, likeliest, tokens), torch.where(is_greedy, largest - largest, log_probs)
        return tokens, log_probs


def _pick(probabilities: Tensor, draws: Tensor) -> Tensor:
    """Returns the tokens, [rows], at the quantiles `draws`, [rows, 1], of [rows, vocabulary] probabilities.

    It picks a block first and then a token within it, since a cumulative sum over the whole vocabulary is slow.
    """
    blocks = probabilities.unflatten(1, (-1, math.gcd(probabilities.shape[1], BLOCK)))
    masses = blocks.sum(dim=-1)
    # The sum is in the widest dtype, so that rare tokens late in a large vocabulary keep their probability.
    ends = masses.cumsum(dim=-1, dtype=draws.dtype)
    targets = draws * ends[:, -1:]
    block = torch.searchsorted(ends, targets, right=True).clamp(max=ends.shape[1] - 1)  # A NaN finds no block.
    within = (1 - (ends.gather(1, block) - targets) / masses.gather(1, block)).clamp(
        0, 1 - torch.finfo(draws.dtype).eps
    )
    ends = blocks.take_along_dim(block[:, :, None], dim=1)[:, 0].cumsum(dim=-1, dtype=draws.dtype)
    offset = torch.searchsorted(ends, within * ends[:, -1:], right=True).clamp(max=ends.shape[1] - 1)
    return (block * blocks.shape[2] + offset)[:, 0]
