"""Runs MoE experts as grouped matrix products. An NPU needs its own operator, since `grouped_mm` would loop there."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from workers.models.compiled import Compiled, is_on_gpu
from workers.models.swiglu import joined_swiglu

NPU_IMPLEMENTATION, COMPILED_IMPLEMENTATION = "lookonce_npu", "lookonce_compiled"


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


def _sort_by_expert(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Returns the order that sorts the flattened choices by expert, and each expert's number of tokens."""
    # An NPU sorts and counts integers on its slow scalar cores. A GPU counts only integers deterministically.
    choices = chosen.flatten().to(torch.int32 if is_on_gpu(chosen) else torch.float32)
    return choices.argsort(stable=True), torch.histc(choices, experts, 0, experts).long()


def _run_on_npu(experts: Any, hidden: Tensor, chosen: Tensor, router_weights: Tensor) -> Tensor:
    """Runs a Transformers experts module on an NPU.

    `hidden` and the result are [tokens, hidden]. `chosen` and `router_weights` are [tokens, experts per token].
    """
    order, counts = _sort_by_expert(chosen, experts.num_experts)
    inputs = hidden.index_select(0, order // chosen.shape[1])
    gate, up = grouped_product(inputs, experts.gate_up_proj.mT, counts, on_npu=True).chunk(2, dim=1)
    outputs = grouped_product(experts.act_fn(gate) * up, experts.down_proj.mT, counts, on_npu=True)
    by_token = torch.empty_like(outputs).index_copy(0, order, outputs).unflatten(0, chosen.shape)
    return (by_token * router_weights[:, :, None]).sum(dim=1).to(hidden.dtype)


def _run_compiled(experts: Any, hidden: Tensor, chosen: Tensor, router_weights: Tensor) -> Tensor:
    """Runs a Transformers experts module with the arguments of `_run_on_npu`, and with fewer passes over memory.

    The router's weights are applied with the activation, where a row is narrowest.
    """
    order, counts = _sort_by_expert(chosen, experts.num_experts)
    tokens = order // chosen.shape[1]
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device)).view_as(chosen)
    gate_up = grouped_product(_Dispatch.apply(hidden, tokens, rows), experts.gate_up_proj.mT, counts, on_npu=False)
    gated = joined_swiglu(gate_up, router_weights.flatten().index_select(0, order))
    return _Combine.apply(grouped_product(gated, experts.down_proj.mT, counts, on_npu=False), tokens, rows)


@Compiled
def _sum_rows(rows: Tensor, *, table: Tensor) -> Tensor:
    """Returns [tokens, hidden]: the sum of each token's rows of the table. `rows` is [tokens, experts per token]."""
    return table[rows].sum(dim=1)


class _Dispatch(torch.autograd.Function):
    """Copies each token to a row for each of its experts. `tokens` has each row's token, and `rows` each token's rows.

    Autograd's own backward pass would scatter with atomic additions in 16 bits.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return hidden.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _sum_rows(*ctx.saved_tensors, table=gradient.contiguous()), None, None


class _Combine(torch.autograd.Function):
    """Adds up each token's rows. It is the transpose of `_Dispatch`."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        return _sum_rows(rows, table=outputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, *ctx.saved_tensors), None, None


ALL_EXPERTS_FUNCTIONS.register(NPU_IMPLEMENTATION, _run_on_npu)
ALL_EXPERTS_FUNCTIONS.register(COMPILED_IMPLEMENTATION, _run_compiled)
