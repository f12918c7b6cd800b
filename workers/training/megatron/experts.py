"""Grouped experts for Megatron without Transformer Engine, where Megatron's own experts run one after another."""

from typing import Any

import torch
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import Tensor

from workers.models.experts import grouped_product


class GroupedExperts(SequentialMLP):
    """Keeps each expert's weights where `SequentialMLP` has them, and stacks them for two grouped products."""

    def forward(self, inputs: Tensor, counts: Tensor, router_weights: Tensor) -> tuple[Tensor, None]:
        """Maps `inputs`, [tokens, hidden] sorted by expert, to the same shape.

        `counts` has the number of tokens of each local expert, and `router_weights` is [tokens].
        """
        experts: Any = self.local_experts
        if len(experts) == 1 or not len(inputs):  # The grouped kernels take neither.
            return super().forward(inputs, counts, router_weights)
        counts = counts.to(inputs.device, torch.int64, non_blocking=True)

        def product(states: Tensor, layer: str) -> Tensor:
            weights = torch.stack([getattr(expert, layer).weight for expert in experts])
            return grouped_product(states, weights.mT, counts, on_npu=inputs.device.type == "npu")

        gate, up = product(inputs, "linear_fc1").chunk(2, dim=1)
        return product(
            (self.config.activation_func(gate) * up * router_weights[:, None]).to(inputs.dtype), "linear_fc2"
        ), None
