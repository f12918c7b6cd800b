"""Groups that the native engine prefilled together, so that their running responses have one length."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from workers.batch import GenerationOutput, Prompt, Response
from workers.rollout.engine import SamplingParams
from workers.rollout.native.kv_cache import DecodeLayout
from workers.rollout.native.sampler import Sampler


class DecodeBatch:
    def __init__(
        self,
        prompts: Sequence[Prompt],
        sampling: SamplingParams,
        layout: DecodeLayout,
        stops: Tensor,
        experts: list[Any],
        idle_share: float,
    ) -> None:
        """`experts` has, for each prompt in the layout, [tokens, layers, experts a token] or None.

        Responses that have ended keep their rows, and draw tokens that nobody reads, up to `idle_share` of the rows.
        """
        self.idle_share = idle_share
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
        self.rows = torch.arange(len(requests), device=device)  # The responses that the layout holds.
        self.prompt_experts = experts
        # [responses, max tokens, layers, experts a token]
        self.experts = None if experts[0] is None else experts[0].new_zeros((*self.tokens.shape, *experts[0].shape[1:]))

    def __len__(self) -> int:
        return len(self.rows)

    def next_inputs(self) -> tuple[Tensor, Tensor]:
        """Each row's last token and its position, both [rows]. The cache makes room for them."""
        position = self.layout.length
        self.layout.advance()
        return self.tokens[self.rows, position], self.starts[self.rows] + position

    def extend(self, logits: Tensor, experts: Tensor | None = None) -> None:
        """logits [rows, vocabulary], and the experts that the inputs went to."""
        rows, position = self.rows, self.layout.length
        if self.experts is not None and experts is not None:
            self.experts[rows, position - 1] = experts
        tokens, log_probs = self.sampler.sample(logits, rows, position)
        self.tokens[rows, position], self.log_probs[rows, position] = tokens, log_probs
        lengths = self.lengths[rows]
        is_running = (tokens[:, None] != self.stops).all(dim=1) & (lengths > position + 1)
        if ended := len(rows) - int(is_running.sum()):
            self.lengths[rows] = torch.where(is_running, lengths, lengths.clamp(max=position + 1))
            if ended > self.idle_share * len(rows):
                self.rows = rows[is_running]
                self.layout.keep(is_running)

    def results(self) -> list[GenerationOutput]:
        stops = set(self.stops.tolist())
        rows = zip(self.tokens.cpu().numpy(), self.log_probs.cpu().numpy(), self.lengths.tolist(), strict=True)
        responses = [
            Response.sampled(ids[:length], scores[:length], stops, _kept(self.experts, (number, slice(length - 1))))
            for number, (ids, scores, length) in enumerate(rows)
        ]
        return [
            GenerationOutput(
                tuple(responses[first : first + self.n]), _kept(self.prompt_experts[first // self.layout.group_size])
            )
            for first in range(0, len(responses), self.n)
        ]


def _kept(experts: Tensor | None, part: Any = slice(None)) -> Tensor | None:
    """Copied: a view would be sent with all of the memory behind it."""
    return None if experts is None else experts[part].to("cpu", copy=True)
