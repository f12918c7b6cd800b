"""Applies PEFT's LoRA adapters to Megatron's linear layers, which fuse and split Transformers' layers."""

from collections.abc import Mapping
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn
from torch.nn.functional import linear

from workers.training.megatron.mapping import Placement, Split


class FusedAdapter(nn.Module):
    """The adapters of the Transformers layers that one Megatron linear layer holds.

    Each tensor-parallel rank has the whole of PEFT's matrices and uses its part of them, so their gradients are summed
    over those ranks. The ranks exchange only the low-rank states.
    """

    indices: Tensor

    def __init__(self, placement: Placement, layers: Mapping[str, Any]) -> None:
        """`layers` has the Transformers layer of each weight in `placement`. Some may have no adapter."""
        super().__init__()
        self.split, self.layers = placement.split, list(layers.values())
        self.downs = nn.ParameterList(_matrix(layer.lora_A) for layer in self.layers if _is_adapted(layer))
        self.ups = nn.ParameterList(_matrix(layer.lora_B) for layer in self.layers if _is_adapted(layer))
        axis, starts, total = int(self.split is Split.COLUMNS), {}, 0
        for name, layer in layers.items():
            starts[name], total = total, total + layer.weight.shape[axis]
        # The rows or columns that this rank has of the layers' concatenated weights, in Megatron's order.
        indices = [
            torch.arange(block.sizes[axis]) + block.offsets[axis] + starts[block.name] for block in placement.blocks
        ]
        self.register_buffer("indices", torch.cat(indices), persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        """Returns what to add to the linear layer's output, given its input. Both are [tokens, 1, width]."""
        down = torch.cat(list(self.downs))  # [sum of the ranks, in]
        up = torch.block_diag(*(self._scaled_up(layer, down) for layer in self.layers))  # [out, sum of the ranks]
        if self.split is Split.COLUMNS:
            partial_sums = linear(inputs, down.index_select(1, self.indices))
            return linear(tensor_parallel.reduce_scatter_to_sequence_parallel_region(partial_sums), up)
        states = tensor_parallel.gather_from_sequence_parallel_region(linear(inputs, down))
        return linear(states, up.index_select(0, self.indices))

    def add_to_output(self, _: nn.Module, arguments: tuple[Tensor], output: Any) -> tuple[Tensor, Any]:
        """A forward hook for the linear layer, which also returns a bias that it has left to a later step."""
        states, bias = output
        return states + self(*arguments), bias

    @staticmethod
    def _scaled_up(layer: Any, like: Tensor) -> Tensor:
        if not _is_adapted(layer):
            return like.new_zeros(layer.out_features, 0)
        (scale,) = layer.scaling.values()  # It is read on every call, since `adapters_off` changes it.
        return _matrix(layer.lora_B) * scale


def add_adapters(module: nn.Module, placement: Placement, hf_model: nn.Module) -> None:
    """Gives a module the adapters that `hf_model` has for its weight, if there are any."""
    layers = {name: hf_model.get_submodule(name.rpartition(".")[0]) for name in placement.hf_names}
    if any(map(_is_adapted, layers.values())):
        module.adapter = adapter = FusedAdapter(placement, layers)
        module.register_forward_hook(adapter.add_to_output)


def _is_adapted(layer: nn.Module) -> bool:
    return hasattr(layer, "lora_A")


def _matrix(by_adapter: nn.ModuleDict) -> Any:
    (layer,) = by_adapter.values()
    return layer.weight
