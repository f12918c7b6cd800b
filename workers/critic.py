"""The critic role: PPO's value function."""

import torch

from conf.schema import ModelConfig, OptimConfig
from workers.batch import Group, Objective, TokenValues
from workers.cluster.host import Host
from workers.device import Device
from workers.models.checkpoint import Checkpoint
from workers.models.value_model import ValueModel
from workers.training.backend import PassResult, TrainingBackend, UpdateResult
from workers.training.micro_batches import MicroBatchLimit
from workers.training.single_device import SingleDeviceBackend


class CriticWorker:
    def __init__(self, host: Host, model: ModelConfig, optim: OptimConfig, device: Device) -> None:
        weights = Checkpoint(model.path, key="critic.model.path").load_model(device.kind, torch.float32)
        value_model = ValueModel(weights, model, host.workers["actor"].policy.features)
        self.backend: TrainingBackend[TokenValues] = SingleDeviceBackend(value_model, device, optim)

    def score(self, groups: list[Group], limit: MicroBatchLimit) -> PassResult[TokenValues]:
        return self.backend.score(groups, limit)

    def update(
        self, groups: list[Group], limit: MicroBatchLimit, objective: Objective[TokenValues], learning_rate: float
    ) -> UpdateResult[TokenValues]:
        return self.backend.update(groups, limit, objective, learning_rate)
