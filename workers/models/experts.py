"""All experts' matrix products in one call. On an NPU, PyTorch's `grouped_mm` would loop over the experts."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

NPU_IMPLEMENTATION = "lookonce_npu"


def grouped_product(rows: Tensor, weights: Tensor, counts: Tensor, on_npu: bool) -> Tensor:
    """rows [rows, in], sorted by expert; weights [experts, in, out]; counts int64 [experts] -> [rows, out]."""
    if on_npu:
        return _NPUProduct.apply(rows, weights, counts)
    return torch.nn.functional.grouped_mm(rows, weights, offs=counts.cumsum(0, dtype=torch.int32))


def _npu_product(left: Tensor, right: Tensor, counts: Tensor, sums_over_rows: bool = False) -> Tensor:
    """Groups run along the result's rows or, for a weight's gradient, along the axis that is summed."""
    grouping = {"group_type": 2, "split_item": 3} if sums_over_rows else {"group_type": 0, "split_item": 2}
    # `group_list_type` 1 means counts, where 0 would mean their running sum.
    return torch.ops.npu.npu_grouped_matmul([left], [right], group_list=counts, group_list_type=1, **grouping)[0]


class _NPUProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights, counts)
        return _npu_product(rows, weights, counts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weights, counts), gradient = ctx.saved_tensors, gradient.contiguous()
        of_rows = _npu_product(gradient, weights.mT, counts) if ctx.needs_input_grad[0] else None
        of_weights = _npu_product(rows.T, gradient, counts, sums_over_rows=True) if ctx.needs_input_grad[1] else None
        return of_rows, of_weights, None


def _run_experts(experts: Any, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """hidden and result: [tokens, hidden]; chosen and shares: [tokens, experts a token]."""
    choices = chosen.flatten().float()  # An NPU sorts and counts integers on its slow scalar cores.
    order = choices.argsort(stable=True)
    counts = torch.histc(choices, experts.num_experts, 0, experts.num_experts).long()
    rows = hidden.index_select(0, order // chosen.shape[1])
    gate, up = grouped_product(rows, experts.gate_up_proj.mT, counts, on_npu=True).chunk(2, dim=1)
    outputs = grouped_product(experts.act_fn(gate) * up, experts.down_proj.mT, counts, on_npu=True)
    by_token = torch.empty_like(outputs).index_copy(0, order, outputs).unflatten(0, chosen.shape)
    return (by_token * shares[:, :, None]).sum(dim=1).to(hidden.dtype)


ALL_EXPERTS_FUNCTIONS.register(NPU_IMPLEMENTATION, _run_experts)
