"""The state of groups that the native engine prefilled together, whose running responses all have the same length."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from workers.batch import GenerationOutput, Prompt, Response
from workers.rollout.engine import SamplingParams
from workers.rollout.native.kv_cache import DecodeLayout
from workers.rollout.native.sampler import Sampler


class DecodeBatch:
    """Samples and collects the responses of some groups, one token per pass.

    Its length is the number of decode slots.
    """

    def __init__(
        self,
        prompts: Sequence[Prompt],
        sampling: SamplingParams,
        layout: DecodeLayout,
        stops: Tensor,
        experts: list[Any],
        idle_fraction: float,
    ) -> None:
        """Starts with empty responses.

        `experts` has [tokens, layers, experts per token] or None for each prompt in the layout. Responses that have
        ended keep their decode slots, and sample tokens that are never read, until they exceed `idle_fraction` of the
        slots.
        """
        self.idle_fraction = idle_fraction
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
        self.active = torch.arange(len(requests), device=device)  # [slots]: the response in each decode slot
        self.prompt_experts = experts
        # [responses, max tokens, layers, experts per token]
        self.experts = None if experts[0] is None else experts[0].new_zeros((*self.tokens.shape, *experts[0].shape[1:]))

    def __len__(self) -> int:
        return len(self.active)

    def next_inputs(self) -> tuple[Tensor, Tensor]:
        """Returns each slot's last token and its position, both [slots], and advances the KV cache by one token."""
        position = self.layout.length
        self.layout.advance()
        return self.tokens[self.active, position], self.starts[self.active] + position

    def extend(self, logits: Tensor, experts: Tensor | None = None) -> None:
        """Samples the next tokens from `logits`, [slots, vocabulary], and drops the responses that have ended.

        `experts` has the experts that the pass's input tokens were routed to.
        """
        active, position = self.active, self.layout.length
        if self.experts is not None and experts is not None:
            self.experts[active, position - 1] = experts
        tokens, log_probs = self.sampler.sample(logits, active, position)
        self.tokens[active, position], self.log_probs[active, position] = tokens, log_probs
        lengths = self.lengths[active]
        is_running = (tokens[:, None] != self.stops).all(dim=1) & (lengths > position + 1)
        if ended := len(active) - int(is_running.sum()):
            self.lengths[active] = torch.where(is_running, lengths, lengths.clamp(max=position + 1))
            if ended > self.idle_fraction * len(active):
                self.active = active[is_running]
                self.layout.keep(is_running)

    def results(self) -> list[GenerationOutput]:
        """Returns each group's responses."""
        stops = set(self.stops.tolist())
        per_response = zip(self.tokens.cpu().numpy(), self.log_probs.cpu().numpy(), self.lengths.tolist(), strict=True)
        responses = [
            Response.sampled(
                ids[:length], log_probs[:length], stops, _copy_to_host(self.experts, (number, slice(length - 1)))
            )
            for number, (ids, log_probs, length) in enumerate(per_response)
        ]
        return [
            GenerationOutput(
                tuple(responses[first : first + self.n]),
                _copy_to_host(self.prompt_experts[first // self.layout.group_size]),
            )
            for first in range(0, len(responses), self.n)
        ]


def _copy_to_host(experts: Tensor | None, part: Any = slice(None)) -> Tensor | None:
    """Copies a part of the experts to the host. A view would be pickled with all the memory behind it."""
    return None if experts is None else experts[part].to("cpu", copy=True)
