import pytest
import torch
from torch import nn

from workers.device import Device
from workers.rollout.native.onednn import can_prepack
from workers.rollout.native.projection import Projection

CPU = Device("cpu", torch.float32)
needs_onednn = pytest.mark.skipif(not can_prepack(CPU), reason="needs MKL and oneDNN")


@needs_onednn
def test_prepacking_does_not_depend_on_compilation():
    assert can_prepack(Device("cpu", torch.float32, allows_compile=False))


def two_layers(bias):
    torch.manual_seed(0)
    return nn.Linear(37, 53, bias), nn.Linear(37, 5, bias)


@needs_onednn
@torch.no_grad()
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("rows", [1, 7, 17, 32, 255, 300])
def test_any_number_of_rows_gets_the_plain_product(rows, bias):
    layers, states = two_layers(bias), torch.randn(37, rows).T
    if bias:
        layers[0].bias.data = torch.randn(53, 2)[:, 0]
    for count in (1, 2):
        projection = Projection(*layers[:count])
        projection.prepack()
        torch.testing.assert_close(projection(states), torch.cat([layer(states) for layer in layers[:count]], dim=1))


@torch.no_grad()
@pytest.mark.parametrize("bias", [False, True])
def test_what_is_written_to_joined_layers_reaches_their_one_product(bias):
    sources, states = two_layers(bias), torch.randn(3, 37)
    projection = Projection(*two_layers(bias))
    projection.join(CPU)
    for layer, source in zip(projection.layers, sources, strict=True):
        layer.load_state_dict(source.state_dict())
        layer.forward = None
    torch.testing.assert_close(projection(states), torch.cat([source(states) for source in sources], dim=1))


@needs_onednn
@torch.no_grad()
def test_onednn_meets_few_numbers_of_rows_since_it_keeps_a_kernel_for_each():
    projection = Projection(nn.Linear(4, 4))
    projection.prepack()
    with torch.profiler.profile(record_shapes=True) as profile:
        for rows in range(1, 400):
            projection(torch.ones(rows, 4))
    met = {event.input_shapes[0][0] for event in profile.events() if event.name == "mkldnn::_linear_pointwise"}
    assert met == {*range(1, 16), *range(16, 257, 16)}
