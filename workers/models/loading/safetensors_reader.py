"""Reads parts of tensors from safetensors files, under the names and in the layout that they have in memory."""

from collections.abc import Sequence
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from workers.models.families.base import HEAD_WEIGHT, Family

# PEFT's file, and what it puts before each name there.
ADAPTER_FILE, ADAPTER_PREFIX = "adapter_model.safetensors", "base_model.model."


def adapter_names(layer: str) -> list[str]:
    return [f"{layer}.lora_{half}.weight" for half in "AB"]


def merge_adapter(weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """[out, in], [rank, in] and [out, rank] -> fp32 [out, in]."""
    return weight.float().addmm(up.float(), down.float(), alpha=scale)


class StoredWeights:
    def __init__(self, files: Sequence[Path], family: Family, prefix: str = "") -> None:
        """Reads the headers only. `prefix` is dropped from the names that have it."""
        self.files = files
        self.places: dict[str, tuple[Path, str]] = {}  # Each tensor's file, and its name there.
        stored_shapes = {}
        for file in files:
            with safe_open(file, "pt") as opened:
                for stored in opened.offset_keys():
                    name = family.weight_name(stored.removeprefix(prefix))
                    self.places[name], stored_shapes[name] = (file, stored), opened.get_slice(stored).get_shape()
        # A tied weight may be stored under either of its names.
        if family.ties_embeddings and HEAD_WEIGHT in self.places and family.embedding_name not in self.places:
            self.places[family.embedding_name] = self.places.pop(HEAD_WEIGHT)
            stored_shapes[family.embedding_name] = stored_shapes.pop(HEAD_WEIGHT)
        self.transposed = {name for name in stored_shapes if family.is_transposed(name, stored_shapes)}
        self.shapes = {
            name: (*shape[:-2], *reversed(shape[-2:])) if name in self.transposed else tuple(shape)
            for name, shape in stored_shapes.items()
        }

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        """A view of the mapped file. Each call maps it anew, so that pages leave memory with the tensor."""
        file, stored = self.places[name]
        with safe_open(file, "pt") as opened:
            tensor = opened.get_tensor(stored)[rows]
        return tensor.mT if name in self.transposed else tensor
