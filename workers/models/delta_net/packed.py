"""Runs a gated delta net on a packed sequence: each prompt once, and then each response from where its prompt ended.

A prompt reaches a response only through its last inputs to the convolution and its final state, so this is exact.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import conv1d, silu

from workers.models.delta_net.inputs import DeltaInputs
from workers.models.delta_net.rule import DeltaRule

_NO_TOKEN = -1  # Before a prompt's start, the convolution reads zeros.


@dataclass(frozen=True)
class PackedRecurrence:
    """A `Recurrence` over packed groups.

    It orders the sequences as all prompts, and then all responses that feed a token.
    """

    sources: Tensor  # [extended tokens]: each sequence's tokens after the `kernel size - 1` that precede them
    convolved: Tensor  # [tokens]: the sequences' tokens, as indices into the convolution's output
    tokens: Tensor  # [tokens]: the same tokens, as indices into the packed sequence
    last_inputs: Tensor  # [sequences, kernel size]: each sequence's last entries of `sources`
    prompt_tokens: int
    prompts: DeltaRule
    responses: DeltaRule | None
    parents: Tensor  # [responses]: the index of each one's prompt

    @classmethod
    def of(
        cls, groups: Sequence[tuple[int, Sequence[int]]], kernel_size: int, rule: Callable[[list[int]], DeltaRule]
    ) -> Self:
        """Takes each prompt's length, and how many tokens each of its responses feeds."""
        reach, start = kernel_size - 1, 0
        prompts, responses, parents = [], [], []
        for index, (prompt_length, lengths) in enumerate(groups):
            prompt = torch.cat([torch.full((reach,), _NO_TOKEN), torch.arange(start, start + prompt_length)])
            prompts.append(prompt)
            start += prompt_length
            for length in filter(None, lengths):
                responses.append(torch.cat([prompt[prompt_length:], torch.arange(start, start + length)]))
                parents.append(index)
                start += length
        extended = prompts + responses
        lengths, sources = [len(own) - reach for own in extended], torch.cat(extended)
        convolved = torch.arange(start) + reach * torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
        return cls(
            sources=sources,
            convolved=convolved,
            tokens=sources[convolved + reach],
            last_inputs=torch.stack([own[-kernel_size:] for own in extended]),
            prompt_tokens=sum(lengths[: len(prompts)]),
            prompts=rule(lengths[: len(prompts)]),
            responses=rule(lengths[len(prompts) :]) if responses else None,
            parents=torch.tensor(parents, dtype=torch.long),
        )

    def after_earlier_inputs(self) -> Self:
        """Returns the recurrence of prompts that continue earlier tokens. Call it on the host.

        Its inputs must end in further rows: the last `kernel size - 1` inputs before each prompt, in order.
        """
        is_earlier, sources = self.sources == _NO_TOKEN, self.sources.clone()
        sources[is_earlier] = len(self.tokens) + torch.arange(int(is_earlier.sum()))
        starts = is_earlier.nonzero()[:: self.last_inputs.shape[1] - 1, 0]
        ends = torch.cat([starts[1:], torch.tensor([len(sources)])])
        last_inputs = sources[ends[:, None] + torch.arange(-self.last_inputs.shape[1], 0)]
        return replace(self, sources=sources, last_inputs=last_inputs)

    def __call__(self, layer: int, inputs: DeltaInputs) -> Tensor:
        return self.run(inputs)[0]

    def run(self, inputs: DeltaInputs, initial_states: Tensor | None = None) -> tuple[Tensor, list[Tensor]]:
        """Returns the output, and the final states: the prompts', and then the responses' if any feeds a token.

        `initial_states` is [prompts, value heads, key dim, value dim]. The default is zeros.
        """
        extended, filters = gather_inputs(inputs.mixed, self.sources), inputs.filters
        mixed = silu(conv1d(extended.T[None], filters[:, None], groups=len(filters))[0].T[self.convolved])
        gates = (own.index_select(0, self.tokens) for own in (inputs.log_decay, inputs.beta))
        sizes = [self.prompt_tokens, len(mixed) - self.prompt_tokens]
        of_prompts, of_responses = zip(*(own.split(sizes) for own in (mixed, *gates)), strict=True)

        def scan(rule: DeltaRule, parts: tuple[Tensor, ...], state: Tensor | None) -> tuple[Tensor, Tensor]:
            return rule(*inputs.by_head(parts[0]), parts[1], parts[2], state)

        results = [scan(self.prompts, of_prompts, initial_states)]
        if self.responses:  # The backward pass adds up the responses' gradients in their prompt's state.
            results.append(scan(self.responses, of_responses, results[0][1].index_select(0, self.parents)))
        output = torch.cat([own for own, _ in results])
        return torch.empty_like(output).index_copy_(0, self.tokens, output), [state for _, state in results]


def gather_inputs(mixed: Tensor, indices: Tensor) -> Tensor:
    """Returns the rows of [tokens, channels] at some `sources`, as [..., channels], with zeros where no token is."""
    flat = indices.flatten()
    gathered = mixed.index_select(0, flat.clamp(min=0)).masked_fill_((flat == _NO_TOKEN)[:, None], 0)
    return gathered.unflatten(0, indices.shape)
