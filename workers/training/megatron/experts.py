"""Grouped experts for Megatron without Transformer Engine, where Megatron's own experts run one after another."""

from typing import Any

import torch
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import Tensor
from torch.nn.functional import pad

from workers.models.experts import grouped_product
from workers.models.swiglu import joined_swiglu


class GroupedExperts(SequentialMLP):
    """Keeps each expert's weights where `SequentialMLP` has them, and stacks them for two grouped products."""

    def forward(self, inputs: Tensor, counts: Tensor, router_weights: Tensor) -> tuple[Tensor, None]:
        """Maps `inputs`, [tokens, hidden] sorted by expert, to the same shape.

        `counts` has the number of tokens of each local expert, and `router_weights` is [tokens].
        """
        experts: Any = self.local_experts
        if len(experts) == 1:  # The grouped kernels take no single group.
            return super().forward(inputs, counts, router_weights)
        if not len(inputs):
            # Nor an empty input. One token is made up, since Megatron's loop would finish the gradients in another
            # order than the other ranks do, and overlapped sums start in that order.
            padded = pad(inputs, (0, 0, 0, 1)), pad(counts[1:], (1, 0), value=1), pad(router_weights, (0, 1))
            return self.forward(*padded)[0][:0], None
        counts = counts.to(inputs.device, torch.int64, non_blocking=True)

        def product(states: Tensor, layer: str) -> Tensor:
            weights = torch.stack([getattr(expert, layer).weight for expert in experts])
            return grouped_product(states, weights.mT, counts, on_npu=inputs.device.type == "npu")

        return product(self.activate(product(inputs, "linear_fc1"), router_weights), "linear_fc2"), None

    def activate(self, gate_up: Tensor, router_weights: Tensor) -> Tensor:
        """Maps [tokens, 2 x width] to [tokens, width]."""
        gate, up = gate_up.chunk(2, dim=1)
        return (self.config.activation_func(gate) * up * router_weights[:, None]).to(gate_up.dtype)


class CompiledGroupedExperts(GroupedExperts):
    def activate(self, gate_up: Tensor, router_weights: Tensor) -> Tensor:
        return joined_swiglu(gate_up, router_weights)
