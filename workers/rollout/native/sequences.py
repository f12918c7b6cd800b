"""The state of the native engine's unfinished requests."""

import functools
import itertools
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from workers.batch import Prompt, Response
from workers.rollout.native.kv_cache import pages_for
from workers.rollout.requests import Distribution, Request, RequestResult
from workers.rollout.stop_strings import StopStrings


@dataclass(eq=False)
class SequenceState:
    """One request's tokens after its shared prompt, and their pages."""

    request: Request
    stop_tokens: Collection[int]
    # The prompt's last token, the tail, and the new tokens. All but the last are in the cache, and the last is fed
    # next. Feeding the prompt's last token here lets the decoding pass sample a response's first token too.
    tokens: list[int]
    log_probs: list[float] = field(default_factory=list)  # Of the new tokens.
    experts: list[Tensor] = field(default_factory=list)  # Runs of [fed tokens, layers, experts per token].
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # From when it is resumed until it runs: how many of its tokens are in the cache.
    # While it is paused, by layer: each delta net's state, and its convolution's last inputs.
    states: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    stop_strings: StopStrings | None = None
    has_stop_string: bool = False

    @property
    def remaining(self) -> int:
        """The number of tokens that the limit still allows."""
        return self.request.max_tokens - len(self.log_probs)

    @property
    def has_ended(self) -> bool:
        has_stopped = self.has_stop_string or self.tokens[-1] in self.stop_tokens
        return bool(self.log_probs) and (not self.remaining or has_stopped)

    @property
    def pauses(self) -> bool:
        return self.request.may_continue and self.has_ended

    @property
    def last_position(self) -> int:
        """The position of the token that is fed next, counted from the prompt's `next_position`."""
        images = self.request.tail_images
        return len(self.tokens) - 2 + (images.shift if images else 0)

    def continues(self, earlier: Self) -> bool:
        return len(self.tokens) > len(earlier.tokens) and self.tokens[: len(earlier.tokens)] == earlier.tokens

    def take_over(self, earlier: Self) -> None:
        """Takes the cache of a paused sequence that this one continues."""
        self.pages, self.states, self.experts = earlier.pages, earlier.states, earlier.experts
        self.cached = len(earlier.tokens) - 1

    @functools.cached_property
    def draws(self) -> np.ndarray:
        """A uniform random number for each new token. The tail uses up numbers too, so it continues the same stream."""
        skipped = len(self.request.tail)
        return np.random.default_rng(self.request.seed).random(skipped + self.request.max_tokens)[skipped:]

    def missing_pages(self, passes: int) -> int:
        """Returns the number of further pages that it needs for this many decoding passes."""
        # A row that has reached its limit goes on writing to its last slot, so one that is kept needs a spare slot.
        slots = len(self.tokens) - 1 + min(passes, self.remaining + self.request.may_continue)
        return max(0, pages_for(slots) - len(self.pages))

    def extend(self, tokens: list[int], log_probs: list[float], experts: Tensor | None) -> None:
        """Appends sampled tokens, up to the first stop token or string, or the limit."""
        ends = (count for count, token in enumerate(tokens, 1) if token in self.stop_tokens)
        count = min(next(ends, len(tokens)), self.remaining)
        if self.stop_strings:
            turn = itertools.islice(reversed(self.tokens), len(self.tokens) - 1 - self.request.turn_start)
            if end := self.stop_strings.end_in(tokens[:count], turn):
                count, self.has_stop_string = end, True
        if not np.isfinite(log_probs[:count]).all():
            raise FloatingPointError("The model gave non-finite logits. Check the checkpoint, or lower the rate.")
        self.tokens += tokens[:count]
        self.log_probs += log_probs[:count]
        if experts is not None:
            self.experts.append(experts[:count].clone())

    def result(self, prompt_experts: Tensor | None) -> RequestResult:
        new_tokens = self.tokens[len(self.tokens) - len(self.log_probs) :]
        experts = torch.cat(self.experts)[1:].clone() if self.experts else None
        response = Response.sampled(new_tokens, self.log_probs, self.stop_tokens, experts)
        if self.has_stop_string or not self.has_ended:
            response = replace(response, truncated=False)
        return RequestResult(self.request.id, response, not self.has_ended, prompt_experts)


@dataclass(eq=False)
class GroupState:
    """Unfinished sequences that share a prompt's pages."""

    prompt: Prompt
    distribution: Distribution
    sequences: list[SequenceState]
    pages: list[int] = field(default_factory=list)
    prompt_experts: Tensor | None = None
    paused: int = 0  # The number of further sequences that do not run, and still need the prompt's pages.

    @property
    def shared_tokens(self) -> int:
        return len(self.prompt) - 1

    def missing_pages(self, passes: int) -> int:
        """Returns the number of further pages that it needs for this many decoding passes."""
        own = sum(sequence.missing_pages(passes) for sequence in self.sequences)
        return pages_for(self.shared_tokens) - len(self.pages) + own
