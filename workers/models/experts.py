"""Grouped matrix products for MoE experts. An NPU needs its own operator, since `grouped_mm` would loop there."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

NPU_IMPLEMENTATION = "lookonce_npu"


def grouped_product(inputs: Tensor, weights: Tensor, counts: Tensor, on_npu: bool) -> Tensor:
    """Multiplies each expert's tokens by that expert's weights, and returns [tokens, out].

    `inputs` is [tokens, in], sorted by expert. `weights` is [experts, in, out]. `counts` is int64 [experts].
    """
    if on_npu:
        return _NPUProduct.apply(inputs, weights, counts)
    return torch.nn.functional.grouped_mm(inputs, weights, offs=counts.cumsum(0, dtype=torch.int32))


def _npu_product(left: Tensor, right: Tensor, counts: Tensor, sums_over_tokens: bool = False) -> Tensor:
    """Calls Ascend's grouped matmul.

    The groups split the result's first axis or, for a weight's gradient, the axis that is summed over.
    """
    grouping = {"group_type": 2, "split_item": 3} if sums_over_tokens else {"group_type": 0, "split_item": 2}
    # `group_list_type` 1 means counts, where 0 would mean their running sum.
    return torch.ops.npu.npu_grouped_matmul([left], [right], group_list=counts, group_list_type=1, **grouping)[0]


class _NPUProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weights, counts)
        return _npu_product(inputs, weights, counts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weights, counts), gradient = ctx.saved_tensors, gradient.contiguous()
        input_gradient = _npu_product(gradient, weights.mT, counts) if ctx.needs_input_grad[0] else None
        weight_gradient = (
            _npu_product(inputs.T, gradient, counts, sums_over_tokens=True) if ctx.needs_input_grad[1] else None
        )
        return input_gradient, weight_gradient, None


def _run_experts(experts: Any, hidden: Tensor, chosen: Tensor, router_weights: Tensor) -> Tensor:
    """Runs a Transformers experts module on an NPU.

    `hidden` and the result are [tokens, hidden]. `chosen` and `router_weights` are [tokens, experts per token].
    """
    choices = chosen.flatten().float()  # An NPU sorts and counts integers on its slow scalar cores.
    order = choices.argsort(stable=True)
    counts = torch.histc(choices, experts.num_experts, 0, experts.num_experts).long()
    inputs = hidden.index_select(0, order // chosen.shape[1])
    gate, up = grouped_product(inputs, experts.gate_up_proj.mT, counts, on_npu=True).chunk(2, dim=1)
    outputs = grouped_product(experts.act_fn(gate) * up, experts.down_proj.mT, counts, on_npu=True)
    by_token = torch.empty_like(outputs).index_copy(0, order, outputs).unflatten(0, chosen.shape)
    return (by_token * router_weights[:, :, None]).sum(dim=1).to(hidden.dtype)


ALL_EXPERTS_FUNCTIONS.register(NPU_IMPLEMENTATION, _run_experts)
