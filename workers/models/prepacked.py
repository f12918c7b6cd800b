"""Products of a few rows on a CPU. MKL rearranges the whole weight for each; oneDNN can do that once."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from workers.device import Device

_USUAL_ROWS = 16  # Only a hint for the layout, which serves any number.


def can_prepack(device: Device) -> bool:
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and device == Device("cpu", torch.float32)


@contextlib.contextmanager
def prepacked(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Meanwhile `project` uses a copy of each linear layer's weight, which therefore must not change."""
    layers = [module for module in modules if type(module) is nn.Linear]
    try:
        for layer in layers:
            vars(layer)["prepacked"] = torch.ops.mkldnn._reorder_linear_weight(layer.weight, _USUAL_ROWS)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("prepacked", None)


def project(layer: Any, states: Tensor) -> Tensor:
    """[tokens, inputs] -> [tokens, outputs]. A layer with an adapter has a forward of its own."""
    if (weight := vars(layer).get("prepacked")) is not None:
        return torch.ops.mkldnn._linear_pointwise(states, weight, layer.bias, "none", [], "")
    return linear(states, layer.weight, layer.bias) if type(layer) is nn.Linear else layer(states)
