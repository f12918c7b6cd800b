"""Fast products of a few tokens on a CPU. MKL repacks the whole weight in each call, and oneDNN does so once."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from workers.device import Device

_USUAL_TOKENS = 16  # This is only a hint: the packed weight works for any number of tokens.
# oneDNN keeps a kernel of about 0.4 MiB for each weight shape and token count, so counts are padded to a few values.
_TOKEN_STEP, MAX_TOKENS = 16, 256


def can_prepack(device: Device) -> bool:
    """Returns whether weights can be prepacked, which needs fp32 on a CPU with MKL and oneDNN."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and device.kind == "cpu" and device.compute_dtype == torch.float32


def prepack(weight: Tensor) -> Tensor:
    """Returns a copy of a weight, [outputs, inputs], in oneDNN's layout."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_TOKENS)


def prepacked_linear(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Applies a prepacked weight to [tokens, inputs]. `bias` must be contiguous, since oneDNN ignores its strides."""
    tokens = states.shape[0]
    if tokens > _TOKEN_STEP and tokens % _TOKEN_STEP:
        return prepacked_linear(pad(states, (0, 0, 0, -tokens % _TOKEN_STEP)), weight, bias)[:tokens]
    return torch.ops.mkldnn._linear_pointwise.default(states, weight, bias, "none", [], "")
