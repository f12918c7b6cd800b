"""Reads slices of tensors from safetensors files, under the names and in the axis order of the loaded model."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from workers.models.families.base import HEAD_WEIGHT, Family
from workers.models.split_experts import joined_shapes, part_names

# PEFT's file name, and the prefix of each tensor's name in that file.
ADAPTER_FILE, ADAPTER_PREFIX = "adapter_model.safetensors", "base_model.model."


def adapter_names(layer: str) -> list[str]:
    """Returns the names of a layer's two LoRA matrices, A and B."""
    return [f"{layer}.lora_{half}.weight" for half in "AB"]


def merge_adapter(weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """Returns `weight + scale * up @ down` in fp32. The shapes are [out, in], [out, rank] and [rank, in]."""
    return weight.float().addmm(up.float(), down.float(), alpha=scale)


class StoredWeights:
    """An index of the tensors in some safetensors files."""

    def __init__(self, files: Sequence[Path], family: Family, prefix: str = "") -> None:
        """Reads only the files' headers. `prefix` is removed from the names that have it."""
        self.files, self.family = files, family
        self.locations: dict[str, tuple[Path, str]] = {}  # Each tensor's file, and its name there.
        stored_shapes = {}
        for file in files:
            with safe_open(file, "pt") as opened:
                for stored in opened.offset_keys():
                    name = family.weight_name(stored.removeprefix(prefix))
                    self.locations[name], stored_shapes[name] = (file, stored), opened.get_slice(stored).get_shape()
        # A tied weight may be stored under either of its names.
        if family.ties_embeddings and HEAD_WEIGHT in self.locations and family.embedding_name not in self.locations:
            self.locations[family.embedding_name] = self.locations.pop(HEAD_WEIGHT)
            stored_shapes[family.embedding_name] = stored_shapes.pop(HEAD_WEIGHT)
        self.transposed = {name for name in stored_shapes if family.is_transposed(name, stored_shapes)}
        self.shapes = {
            name: (*shape[:-2], *reversed(shape[-2:])) if name in self.transposed else tuple(shape)
            for name, shape in stored_shapes.items()
        }
        # The tensors of all of a layer's experts whose files have each expert's matrices on their own.
        self.split = joined_shapes(self.shapes)
        self.shapes |= self.split

    def stored_name(self, name: str) -> str:
        """Returns a tensor's name in the files. For one in `split`, its parts' names derive from that."""
        if name not in self.split:
            return self.locations[name][1]
        return self.stored_name(part_names(name, 0)[0]).rsplit(".", 3)[0] + name[name.rindex(".") :]

    def read(self, name: str, first_axis: slice = slice(None)) -> Tensor:
        """Returns a slice of a tensor, as a view of the memory-mapped file.

        Each call maps the file anew, so that its pages leave memory together with the returned tensor.
        """
        if name in self.split:
            experts = range(self.split[name][0])[first_axis]
            parts = [self.read(part) for expert in experts for part in part_names(name, expert)]
            return torch.cat(parts).view(len(experts), *self.split[name][1:])
        file, stored = self.locations[name]
        tensor = _mapped(file, [stored])[stored][first_axis]
        return tensor.mT if name in self.transposed else tensor

    def read_unused(self) -> dict[str, Tensor]:
        """Returns the tensors that the model does not load and an export keeps, as the files name and store them."""
        kept = (own for name, own in self.locations.items() if name.startswith(self.family.unused_prefixes))
        by_file: dict[Path, list[str]] = {}
        for file, stored in kept:
            by_file.setdefault(file, []).append(stored)
        return {name: tensor for file, names in by_file.items() for name, tensor in _mapped(file, names).items()}


def _mapped(file: Path, names: list[str]) -> dict[str, Tensor]:
    with safe_open(file, "pt") as opened:
        return {name: opened.get_tensor(name) for name in names}
