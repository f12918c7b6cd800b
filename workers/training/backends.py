"""Makes the training backend that a role's strategy names."""

import importlib
from typing import Any

from conf.schema import OptimConfig
from workers.models.policy import Policy
from workers.models.value_model import ValueModel
from workers.rank import ModelSpec, Rank
from workers.training.backend import TrainingBackend
from workers.training.fsdp.backend import FSDPBackend
from workers.training.megatron.spec import check_installed


def open_backend(spec: ModelSpec, rank: Rank, optim: OptimConfig | None, temperature: float) -> TrainingBackend[Any]:
    """Without `optim` the model only scores."""
    source = spec.source()
    if spec.megatron:
        check_installed(spec.device.kind)
        if spec.device.kind == "npu":
            importlib.import_module("mindspeed.megatron_adaptor")  # It patches Megatron as that is imported.
        from workers.training.megatron.backend import MegatronBackend

        return MegatronBackend(source, spec, rank, optim, temperature)
    if spec.is_critic:
        return FSDPBackend(ValueModel(source, rank.features, spec.device), source, spec, rank, optim)
    return FSDPBackend(Policy(source, rank.features, spec.device, temperature), source, spec, rank, optim)
