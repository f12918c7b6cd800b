"""Turns an operator's bytes and FLOPs into time, at assumed H100 rates. Nothing here was measured on a GPU.

A kernel takes as long as the slower of its memory traffic and its arithmetic. The host never stalls the device, and
collectives overlap perfectly with kernels. A real GPU is therefore slower.
"""

import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from tests.support.traced_gpu.memory import values_of
from tests.support.traced_gpu.results import name_of, tensors_in

MEMORY_BYTES_PER_S, NVLINK_BYTES_PER_S = 2.8e12, 350e9
MATMUL_FLOPS_PER_S, ATTENTION_FLOPS_PER_S = 700e12, 300e12
MIN_KERNEL_S = 2e-6
PEAK_FLOPS_PER_S = 989e12  # MFU is a share of this.

MATMUL, ATTENTION, MEMORY_BOUND = KINDS = ("matmul", "attention", "memory-bound")

_MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "_grouped_mm"}
_GATHERS = {"index", "index_select", "embedding", "gather"}
_SCATTERS = {"index_copy_", "index_put_", "_index_put_impl_", "scatter_add_", "scatter_"}
_FILLS = {"zero_", "fill_", "zeros_like", "new_zeros", "ones_like", "new_ones", "full_like", "new_full"}


def bytes_of(tensors: Iterable[Tensor]) -> int:
    """The bytes of the tensors that are on the device. A broadcast axis counts once."""
    return sum(
        tensor.itemsize * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
        for tensor in tensors
        if tensor.is_cuda
    )


def memory_seconds(size: float) -> float:
    return max(size / MEMORY_BYTES_PER_S, MIN_KERNEL_S)


def collective_seconds(name: str, size: int) -> float:
    """An all-reduce is a reduce-scatter and then an all-gather."""
    return size / NVLINK_BYTES_PER_S * (2 if "allreduce" in name.replace("_", "") else 1)


def kernel_seconds(operator: OpOverload, args: Any, kwargs: dict[str, Any], result: Any) -> tuple[str, float]:
    """The kernel's kind, and its time."""
    name = name_of(operator)
    seconds = memory_seconds(_traffic(name, args, kwargs, result))
    if name in _MATMULS:
        left, right = args[1:3] if "add" in name else args[:2]
        return MATMUL, max(seconds, 2 * left.numel() * right.shape[-1] / MATMUL_FLOPS_PER_S)
    if "flash_attention" in name or "efficient_attention" in name:
        return ATTENTION, max(seconds, _attention_flops(operator, args, kwargs) / ATTENTION_FLOPS_PER_S)
    return MEMORY_BOUND, seconds


def _traffic(name: str, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    """The bytes that a kernel reads and writes."""
    inputs = tensors_in(args, {key: value for key, value in kwargs.items() if key != "out"})
    outputs = tensors_in([kwargs.get("out", args[0]) if result is None else result], {})
    if name in _GATHERS or name in ("copy_", "_foreach_copy_"):
        return bytes_of(outputs) + bytes_of(outputs if name in _GATHERS else tensors_in(args[1:], {}))
    if name in _SCATTERS:
        return 2 * bytes_of(inputs[-1:])
    if name in _FILLS:
        return bytes_of(outputs)
    if name == "_fused_adamw_":  # It reads weights, gradients and two moments, and writes all but the gradients.
        return 7 * bytes_of(args[0])
    if name == "_fused_rms_norm_backward":  # A second kernel reads both inputs again, for the weight's gradient.
        return 5 * bytes_of(inputs[:1])
    return bytes_of(inputs) + bytes_of(outputs)


def _attention_flops(operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> float:
    """Two products forward, and five backward, where the scores are computed again."""
    named = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
    query, key = named["query"], named["key"]
    if query.dim() == 4:  # [batch, heads, tokens, dim]
        pairs = len(query) * query.shape[2] * key.shape[2]
    else:  # [tokens, heads, dim]
        pairs = int(values_of(named["cum_seq_q"]).diff().long() @ values_of(named["cum_seq_k"]).diff().long())
    products = 5 if "backward" in name_of(operator) else 2
    return 2 * products * pairs * query.shape[1] * query.shape[-1] / (2 if named.get("is_causal") else 1)
