"""The actor role: the policy that trains."""

from pathlib import Path

import torch

from conf.schema import ModelConfig, OptimConfig
from workers.batch import Group, Objective, TokenScores
from workers.cluster.host import Host
from workers.device import Device
from workers.models.checkpoint import Checkpoint
from workers.models.feature_cache import FeatureCache
from workers.models.policy import Policy
from workers.training.backend import PassResult, TrainingBackend, UpdateResult
from workers.training.micro_batches import MicroBatchLimit
from workers.training.single_device import SingleDeviceBackend


class ActorWorker:
    def __init__(self, host: Host, model: ModelConfig, optim: OptimConfig, device: Device, temperature: float) -> None:
        self.device = device
        weights = Checkpoint(model.path).load_model(device.kind, torch.float32)
        self.policy = Policy(weights, model, FeatureCache(int(model.feature_cache_gb * 2**30)), temperature)
        self.backend: TrainingBackend[TokenScores] = SingleDeviceBackend(self.policy, device, optim)

    def score(self, groups: list[Group], limit: MicroBatchLimit) -> PassResult[TokenScores]:
        return self.backend.score(groups, limit)

    def update(
        self, groups: list[Group], limit: MicroBatchLimit, objective: Objective[TokenScores], learning_rate: float
    ) -> UpdateResult[TokenScores]:
        return self.backend.update(groups, limit, objective, learning_rate)

    def save(self, folder: Path) -> None:
        self.backend.save(folder)

    def describe_device(self) -> str:
        return self.device.describe()
