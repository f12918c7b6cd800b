"""Fast linear layers for a few tokens on a CPU. MKL repacks the whole weight in each call, and oneDNN does so once."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from workers.device import Device

_USUAL_TOKENS = 16  # This is only a hint: the packed weight works for any number of tokens.
# oneDNN keeps a kernel of about 0.4 MiB for each weight shape and token count, so counts are padded to a few values.
_TOKEN_STEP, _MAX_TOKENS = 16, 256


def can_prepack(device: Device) -> bool:
    """Returns whether weights can be prepacked, which needs fp32 on a CPU with MKL and oneDNN."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and device == Device("cpu", torch.float32)


@contextlib.contextmanager
def prepacked(layers: Sequence[nn.Linear]) -> Iterator[None]:
    """Makes `project` use a prepacked copy of each layer's weight. The weights must not change meanwhile."""
    try:
        for layer in layers:
            vars(layer)["prepacked"] = torch.ops.mkldnn._reorder_linear_weight(layer.weight, _USUAL_TOKENS)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("prepacked", None)


def project(layer: Any, states: Tensor) -> Tensor:
    """Applies a linear layer to [tokens, inputs], with its prepacked weight if it has one.

    A layer with a LoRA adapter runs its own forward.
    """
    weight, tokens = vars(layer).get("prepacked"), states.shape[0]
    if weight is None or tokens > _MAX_TOKENS:
        return linear(states, layer.weight, layer.bias) if type(layer) is nn.Linear else layer(states)
    if tokens > _TOKEN_STEP and tokens % _TOKEN_STEP:
        return project(layer, pad(states, (0, 0, 0, -tokens % _TOKEN_STEP)))[:tokens]
    bias = None if layer.bias is None else layer.bias.contiguous()  # oneDNN ignores its strides.
    return torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")
