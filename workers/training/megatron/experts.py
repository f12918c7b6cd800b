"""Grouped experts for a Megatron without Transformer Engine, whose own experts then run one after another."""

from typing import Any

import torch
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import Tensor

from workers.models.experts import grouped_product


class GroupedExperts(SequentialMLP):
    """Keeps each expert's weights where `SequentialMLP` has them, and stacks them for two grouped products."""

    def forward(self, rows: Tensor, counts: Tensor, shares: Tensor) -> tuple[Tensor, None]:
        """rows and result: [rows, hidden], sorted by expert; counts: [this rank's experts]; shares: [rows]."""
        experts: Any = self.local_experts
        if len(experts) == 1 or not len(rows):  # The grouped kernels take neither.
            return super().forward(rows, counts, shares)
        counts = counts.to(rows.device, torch.int64, non_blocking=True)

        def product(inputs: Tensor, layer: str) -> Tensor:
            weights = torch.stack([getattr(expert, layer).weight for expert in experts])
            return grouped_product(inputs, weights.mT, counts, on_npu=rows.device.type == "npu")

        gate, up = product(rows, "linear_fc1").chunk(2, dim=1)
        return product((self.config.activation_func(gate) * up * shares[:, None]).to(rows.dtype), "linear_fc2"), None
