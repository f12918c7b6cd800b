"""Converts between a layer's experts as two tensors, as Transformers holds them, and a matrix for each projection.

The files of Qwen3-MoE have the second form. This module imports no family, so the engines' processes can use it.
"""

from collections.abc import Mapping

from torch import Tensor

_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def part_names(name: str, expert: int) -> list[str]:
    """Returns the names of the matrices that make up one expert's slice of the tensor `name`, from top to bottom."""
    experts, _, tensor = name.rpartition(".")
    return [f"{experts}.{expert}.{part}.weight" for part in _PARTS[tensor]]


def split_experts(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Returns the matrices of a tensor [experts, out, in], as views of it, by name."""
    matrices: dict[str, Tensor] = {}
    for expert, own in enumerate(tensor):
        names = part_names(name, expert)
        matrices |= dict(zip(names, own.chunk(len(names)), strict=True))
    return matrices


def joined_shapes(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of the tensors that matrices of these shapes can be joined into, by name.

    A tensor ends before the first expert that lacks a matrix, or has one of another shape.
    """
    joined: dict[str, tuple[int, ...]] = {}
    for tensor, parts in _PARTS.items():
        ending = f".experts.0.{parts[0]}.weight"
        for first in (name for name in shapes if name.endswith(ending)):
            name, count = f"{first.removesuffix(ending)}.experts.{tensor}", 0
            while all(shapes.get(part) == shapes[first] for part in part_names(name, count)):
                count += 1
            joined[name] = (count, len(parts) * shapes[first][0], *shapes[first][1:])
    return joined
