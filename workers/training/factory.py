"""Makes the training backend that a role's strategy names."""

import importlib
from typing import Any

from conf.actor_schema import OptimConfig
from workers.models.policy import Policy
from workers.models.value_model import ValueModel
from workers.rank import RankContext
from workers.specs.megatron import check_installed
from workers.specs.model import ModelSpec
from workers.training.backend import TrainingBackend
from workers.training.fsdp.backend import FSDPBackend


def open_backend(
    spec: ModelSpec, rank: RankContext, optim: OptimConfig | None, temperature: float
) -> TrainingBackend[Any]:
    """Builds a role's model on this rank with FSDP2 or Megatron. Without `optim` the model is frozen."""
    builder = spec.builder()
    if spec.megatron:
        check_installed(spec.device.kind)
        if spec.device.kind == "npu":
            importlib.import_module("mindspeed.megatron_adaptor")  # It patches Megatron as that is imported.
        from workers.training.megatron.backend import MegatronBackend

        return MegatronBackend(builder, spec, rank, optim, temperature)
    if spec.is_critic:
        return FSDPBackend(ValueModel(builder, rank.features, spec.device), builder, spec, rank, optim)
    return FSDPBackend(Policy(builder, rank.features, spec.device, temperature), builder, spec, rank, optim)
