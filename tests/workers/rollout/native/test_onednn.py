import pytest
import torch
from torch import nn

from workers.device import Device
from workers.rollout.native.onednn import can_prepack, prepacked, project

pytestmark = pytest.mark.skipif(not can_prepack(Device("cpu", torch.float32)), reason="needs MKL and oneDNN")


@torch.no_grad()
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("rows", [1, 7, 17, 32, 255, 300])
def test_any_number_of_rows_gets_the_plain_product(rows, bias):
    torch.manual_seed(0)
    layer, states = nn.Linear(37, 53, bias), torch.randn(37, rows).T
    if bias:
        layer.bias.data = torch.randn(53, 2)[:, 0]
    with prepacked([layer]):
        torch.testing.assert_close(project(layer, states), layer(states))


@torch.no_grad()
def test_the_copy_serves_until_the_block_ends_even_by_an_error():
    layer, states = nn.Linear(4, 4, bias=False), torch.ones(2, 4)
    layer.weight.fill_(1)
    with pytest.raises(FloatingPointError), prepacked([layer]):
        layer.weight.fill_(2)
        assert project(layer, states).unique() == 4
        raise FloatingPointError
    assert project(layer, states).unique() == 8


@torch.no_grad()
def test_onednn_meets_few_numbers_of_rows_since_it_keeps_a_kernel_for_each():
    layer = nn.Linear(4, 4)
    with prepacked([layer]), torch.profiler.profile(record_shapes=True) as profile:
        for rows in range(1, 400):
            project(layer, torch.ones(rows, 4))
    met = {event.input_shapes[0][0] for event in profile.events() if event.name == "mkldnn::_linear_pointwise"}
    assert met == {*range(1, 16), *range(16, 257, 16)}
