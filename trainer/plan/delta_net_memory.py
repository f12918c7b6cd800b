"""Estimates the activations of a gated delta net, between its input's norm and its output. Sizes are in bytes."""

import functools
import importlib.util

from workers.models.delta_net.rule import CHUNK
from workers.models.families.dims import DeltaNetDims


@functools.cache
def has_delta_kernels() -> bool:
    """Returns whether flash-linear-attention is installed. Without it the rule takes several times the memory."""
    return importlib.util.find_spec("fla") is not None


def delta_net_bytes(
    net: DeltaNetDims, size: int, uses_kernels: bool, tokens: float, sequences: float
) -> tuple[float, float]:
    """Returns what one layer saves for the backward pass, and the temporaries on top of that.

    `size` is the compute dtype's, and `sequences` counts the prompts and the responses among the `tokens`.
    """
    values, keys = net.value_heads * net.value_dim, net.value_heads * net.key_dim
    state, in_chunk = keys * net.value_dim, net.value_heads * CHUNK
    # The convolution and its SiLU keep their inputs. The gated norm keeps three tensors in fp32, and three more.
    around = tokens * (2 * size * net.channels + 3 * (4 + size) * values)
    if uses_kernels:
        # They keep their inputs and each chunk's triangular inverse. The backward pass makes each chunk's state again.
        saved = tokens * size * (net.channels + in_chunk) + sequences * 4 * state
        return around + saved, tokens * size * (2 * state / CHUNK + 5 * keys + 4 * values)
    # `ChunkedRule` keeps every term in fp32, and each chunk's state.
    padded = _padded(tokens, sequences)
    per_token = 2 * net.key_heads * net.key_dim + 5 * keys + 2 * values + 9 * in_chunk + state / CHUNK
    return around + 4 * padded * per_token, 4 * padded * (3 * keys + 2 * values)


def chunked_inference_bytes(net: DeltaNetDims, size: int, tokens: float, sequences: float) -> float:
    """Returns the peak of one layer with `ChunkedRule` in a pass without gradients, which is at the rule's end."""
    values, keys = net.value_heads * net.value_dim, net.value_heads * net.key_dim
    # The convolution's input, its gathered copy and its output stay alive.
    around = tokens * 3 * size * net.channels
    # So do the rule's terms, and three copies of its output. No chunk's state outlives the next chunk.
    return around + 4 * _padded(tokens, sequences) * (5 * keys + 4 * values + 4 * net.value_heads * CHUNK)


def _padded(tokens: float, sequences: float) -> float:
    """Returns the tokens with `ChunkedRule`'s padding, which is half a chunk for each sequence on average."""
    return tokens + sequences * CHUNK / 2
