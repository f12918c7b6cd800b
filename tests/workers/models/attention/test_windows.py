"""Sliding windows and two-way attention within images, in each layout, against a mask over all tokens."""

import pytest
import torch

from tests.support.gpu_stand_ins import flash_on_cpu
from workers.models.attention.flash import FlashLayout
from workers.models.attention.packed import QUERY_BLOCK, Mask, PackedLayout

GROUPS = [(9, [3, 0, 7]), (1, [1]), (QUERY_BLOCK + 20, [QUERY_BLOCK + 2, 2]), (6, [4])]
IMAGES = [[range(1, 7)], [], [range(3, 5), range(QUERY_BLOCK - 6, QUERY_BLOCK + 9)], [range(3)]]


def is_visible(window, images):
    tokens = []  # Each one's group, response (-1 in the prompt), position and image.
    for group, (prompt, responses) in enumerate(GROUPS):
        image_at = {place: number for number, span in enumerate(images[group] if images else (), 1) for place in span}
        tokens += [(group, -1, place, image_at.get(place, 0)) for place in range(prompt)]
        tokens += [(group, own, prompt + place, 0) for own, length in enumerate(responses) for place in range(length)]
    group, response, position, image = torch.tensor(tokens).T
    same_sequence = (group[:, None] == group) & ((response[:, None] == response) | (response == -1))
    distance = position[:, None] - position
    return (
        same_sequence & ((distance >= 0) | ((image[:, None] == image) & (image > 0))) & (distance < (window or 10**6))
    )


@pytest.mark.parametrize("layout", [PackedLayout, FlashLayout])
@pytest.mark.parametrize("images", [(), IMAGES], ids=["causal", "images"])
@pytest.mark.parametrize("window", [None, 1, 4, QUERY_BLOCK + 30])
def test_a_token_sees_its_window_along_its_own_sequence(layout, images, window):
    torch.manual_seed(0)
    visible = is_visible(window, images)
    *inputs, weights = (torch.randn(len(visible), heads, 8, requires_grad=True) for heads in (4, 2, 2, 4))
    by_head = (own.transpose(0, 1) for own in inputs)
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, visible, scale=0.3, enable_gqa=True)
    with flash_on_cpu():
        actual = layout.of(GROUPS, "cpu", Mask({1: window} if window else {0: 2}, images)).attend(1, *inputs, 0.3)
        results = [(own, *torch.autograd.grad(own, inputs, weights)) for own in (actual, expected.transpose(0, 1))]
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)
