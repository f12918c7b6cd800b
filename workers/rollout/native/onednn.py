"""Products of a few rows on a CPU. MKL rearranges the whole weight for each; oneDNN can do that once."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from workers.device import Device

_USUAL_ROWS = 16  # Only a hint for the layout, which serves any number.
# oneDNN keeps a kernel of about 0.4 MiB for each weight shape and number of rows it has met, so it meets few numbers.
_ROW_STEP, _MOST_ROWS = 16, 256


def can_prepack(device: Device) -> bool:
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and device == Device("cpu", torch.float32)


@contextlib.contextmanager
def prepacked(layers: Sequence[nn.Linear]) -> Iterator[None]:
    """Makes `project` use a prepacked copy of each layer's weight. The weights must not change meanwhile."""
    try:
        for layer in layers:
            vars(layer)["prepacked"] = torch.ops.mkldnn._reorder_linear_weight(layer.weight, _USUAL_ROWS)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("prepacked", None)


def project(layer: Any, states: Tensor) -> Tensor:
    """[tokens, inputs] -> [tokens, outputs]. A layer with an adapter has a forward of its own."""
    weight, rows = vars(layer).get("prepacked"), states.shape[0]
    if weight is None or rows > _MOST_ROWS:
        return linear(states, layer.weight, layer.bias) if type(layer) is nn.Linear else layer(states)
    if rows > _ROW_STEP and rows % _ROW_STEP:
        return project(layer, pad(states, (0, 0, 0, -rows % _ROW_STEP)))[:rows]
    bias = None if layer.bias is None else layer.bias.contiguous()  # oneDNN ignores its strides.
    return torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")
