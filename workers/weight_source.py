"""Stands in for the actor where nothing trains: it reads the engine's weights from files, a bucket at a time."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from workers.cluster.worker_process import WorkerProcess
from workers.liveness import progress
from workers.models.loading.pretrained import PretrainedCheckpoint
from workers.models.loading.safetensors_reader import adapter_names, merge_adapter
from workers.specs.model import ModelSpec
from workers.training import dcp


@dataclass(frozen=True)
class SavedActor:
    """The actor in a training checkpoint. Under LoRA it has only the adapters, which belong to the model `base`."""

    folder: Path
    base: str | None
    lora_scales: dict[str, float]


class WeightSource:
    """Gives the engine in its process a model's weights. It holds no model, and keeps only a checkpoint's adapters."""

    def __init__(
        self, worker_process: WorkerProcess, spec: ModelSpec, merged_scales: dict[str, float], saved: SavedActor | None
    ) -> None:
        """`merged_scales` has the LoRA scale of each layer that the engine wants merged."""
        self.device, self.saved, self.scales = spec.device, saved, saved.lora_scales if saved else merged_scales
        self._saved_shapes = dcp.weight_shapes(saved.folder) if saved else {}
        self._adapters: dict[str, Tensor] = {}
        self._pretrained: PretrainedCheckpoint | None = None
        if not saved:
            builder = spec.builder()
            self._pretrained = builder.pretrained
            if stored := builder.adapters and builder.adapters.stored:
                self._adapters = {name: stored.read(name) for name in stored.shapes}
        elif saved.base:
            self._pretrained = PretrainedCheckpoint(saved.base, family=spec.config.family)
            self._adapters = self._read_saved(list(self._saved_shapes), torch.float32)

    def weights_for_engine(self, names: list[str]) -> dict[str, Tensor]:
        """Returns the named weights whole, on the device and in the compute dtype."""
        kind, dtype = self.device.kind, self.device.compute_dtype
        if not self._pretrained:
            return {name: weight.to(kind) for name, weight in self._read_saved(names, dtype).items()}
        bucket = {}
        for name in names:
            weight = self._adapters[name] if name in self._adapters else self._pretrained.weights.read(name)
            if (layer := name.removesuffix(".weight")) in self.scales:
                down, up = (self._adapters[half].to(kind) for half in adapter_names(layer))
                weight = merge_adapter(weight.to(kind), down, up, self.scales[layer])
            # The engine may keep the tensor, which must then not be a view of a mapped file.
            bucket[name] = weight.to(kind, dtype, copy=True, memory_format=torch.contiguous_format)
            progress.tick()
        return bucket

    def _read_saved(self, names: list[str], dtype: torch.dtype) -> dict[str, Tensor]:
        assert self.saved
        tensors = {name: torch.empty(self._saved_shapes[name], dtype=dtype) for name in names}
        dcp.load({dcp.WEIGHTS + name: tensor for name, tensor in tensors.items()}, self.saved.folder)
        return tensors
