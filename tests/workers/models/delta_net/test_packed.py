"""The packed recurrence, against the rule written out for one token at a time."""

import pytest
import torch
from torch.nn.functional import normalize, pad, silu

from workers.models.delta_net.inputs import DeltaInputs
from workers.models.delta_net.packed import PackedRecurrence
from workers.models.delta_net.rule import CHUNK, ChunkedRule

KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM, KERNEL = 2, 4, 8, 6, 4


def one_sequence(mixed, log_decay, beta, filters):
    convolved = silu((pad(mixed, (0, 0, KERNEL - 1, 0)).unfold(0, KERNEL, 1) * filters).sum(2))
    query, key, value = convolved.split([KEY_HEADS * KEY_DIM] * 2 + [VALUE_HEADS * VALUE_DIM], dim=1)
    query, key = (normalize(own.view(-1, KEY_HEADS, KEY_DIM), dim=2).repeat_interleave(2, 1) for own in (query, key))
    state, outputs = mixed.new_zeros(VALUE_HEADS, KEY_DIM, VALUE_DIM), []
    for token, own_value in enumerate(value.view(-1, VALUE_HEADS, VALUE_DIM)):
        state = state * log_decay[token].exp()[:, None, None]
        change = beta[token, :, None] * (own_value - torch.einsum("hkv,hk->hv", state, key[token]))
        state = state + torch.einsum("hk,hv->hkv", key[token], change)
        outputs.append(torch.einsum("hkv,hk->hv", state, query[token]) / KEY_DIM**0.5)
    return torch.stack(outputs)


@pytest.mark.parametrize("decay", [0.02, 30], ids=["slow_decay", "decay_that_would_overflow"])
@pytest.mark.parametrize(
    "groups", [[(CHUNK + 5, [3, 0, 2 * CHUNK + 1, CHUNK]), (1, [1, 5]), (4, [0]), (2, [7])], [(1, [])]], ids=len
)
def test_each_response_continues_from_its_prompt_alone(groups, decay):
    torch.manual_seed(0)
    tokens, channels = (
        sum(prompt + sum(own) for prompt, own in groups),
        2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM,
    )
    leaves = [torch.randn(tokens, channels), -decay * torch.rand(tokens, VALUE_HEADS), torch.rand(tokens, VALUE_HEADS)]
    mixed, log_decay, beta, filters = leaves = [
        own.requires_grad_() for own in (*leaves, torch.randn(channels, KERNEL))
    ]
    expected, start = [], 0
    for prompt_length, lengths in groups:
        prompt = range(start, start + prompt_length)
        start += prompt_length
        for indices, count in [(prompt, prompt_length)] + [
            ([*prompt, *range(start + sum(lengths[:index]), start + sum(lengths[: index + 1]))], length)
            for index, length in enumerate(lengths)
        ]:
            whole = one_sequence(*(own[list(indices)].double() for own in leaves[:3]), filters.double())
            expected.append(whole[len(whole) - count :].float())
        start += sum(lengths)

    recurrence = PackedRecurrence.of(groups, KERNEL, ChunkedRule.of)
    actual = recurrence(0, DeltaInputs(mixed, filters, log_decay, beta, KEY_DIM, VALUE_DIM))
    weights = torch.randn(actual.shape)
    results = [(output, *torch.autograd.grad(output, leaves, weights)) for output in (actual, torch.cat(expected))]
    for ours, plain in zip(*results, strict=True):
        assert (ours - plain).norm() <= 1e-4 * plain.norm() + 1e-7
