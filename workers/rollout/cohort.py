"""Groups that the native engine prefilled together, so that their running responses have one length."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from workers.batch import Generated, Prompt, Response
from workers.rollout.engine import Sampling
from workers.rollout.kv_cache import DecodeLayout
from workers.rollout.sampler import Sampler


class Cohort:
    def __init__(
        self, prompts: Sequence[Prompt], sampling: Sampling, layout: DecodeLayout, stops: Tensor, experts: list[Any]
    ) -> None:
        """`experts` has, for each prompt in the layout, [tokens, layers, experts a token] or None."""
        device = stops.device
        requests = [(prompt, sample) for prompt in prompts for sample in range(sampling.n)]
        self.n = sampling.n
        self.layout = layout
        self.stops = stops
        self.sampler = Sampler(requests, sampling, device.type)
        self.starts = torch.tensor([prompt.next_position for prompt, _ in requests], device=device)
        self.lengths = torch.tensor([sampling.tokens_after(prompt) for prompt, _ in requests], device=device)
        self.tokens = torch.zeros(len(requests), sampling.max_tokens, dtype=torch.long, device=device)
        self.log_probs = torch.zeros(self.tokens.shape, device=device)
        self.running = torch.arange(len(requests), device=device)
        self.prompt_experts = experts
        # [responses, max tokens, layers, experts a token]
        self.experts = None if experts[0] is None else experts[0].new_zeros((*self.tokens.shape, *experts[0].shape[1:]))

    def __len__(self) -> int:
        return len(self.running)

    def next_inputs(self) -> tuple[Tensor, Tensor]:
        """Each running response's last token and its position, both [running]. The cache makes room for them."""
        position = self.layout.length
        self.layout.advance()
        return self.tokens[self.running, position], self.starts[self.running] + position

    def extend(self, logits: Tensor, experts: Tensor | None = None) -> None:
        """logits [running, vocabulary], and the experts that the inputs went to. Responses that end leave."""
        running, position = self.running, self.layout.length
        if self.experts is not None and experts is not None:
            self.experts[running, position - 1] = experts
        tokens, log_probs = self.sampler.sample(logits, running, position)
        self.tokens[running, position], self.log_probs[running, position] = tokens, log_probs
        ended = (tokens[:, None] == self.stops).any(dim=1) | (self.lengths[running] == position + 1)
        if ended.any():
            self.lengths[running[ended]] = position + 1
            self.running = running[~ended]
            self.layout.keep(~ended)

    def results(self) -> list[Generated]:
        stops = set(self.stops.tolist())
        rows = zip(self.tokens.tolist(), self.log_probs.tolist(), self.lengths.tolist(), strict=True)
        responses = [
            Response.sampled(ids[:length], scores[:length], stops, _kept(self.experts, (number, slice(length - 1))))
            for number, (ids, scores, length) in enumerate(rows)
        ]
        return [
            Generated(
                tuple(responses[first : first + self.n]), _kept(self.prompt_experts[first // self.layout.group_size])
            )
            for first in range(0, len(responses), self.n)
        ]


def _kept(experts: Tensor | None, part: Any = slice(None)) -> Tensor | None:
    """Copied: a view would be sent with all of the memory behind it."""
    return None if experts is None else experts[part].to("cpu", copy=True)
