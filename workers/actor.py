"""The actor role: the policy that trains."""

from pathlib import Path

import torch

from conf.schema import ModelConfig, OptimConfig
from workers.batch import Group, Objective
from workers.cluster.host import Host
from workers.device import Device
from workers.models.checkpoint import Checkpoint
from workers.models.feature_cache import FeatureCache
from workers.models.policy import Policy
from workers.training.backend import PassResult, TrainingBackend
from workers.training.micro_batches import MicroBatchLimit
from workers.training.single_device import SingleDeviceBackend


class ActorWorker:
    def __init__(self, host: Host, model: ModelConfig, optim: OptimConfig, device: Device, temperature: float) -> None:
        self.device = device
        weights = Checkpoint(model.path).load_model(device.kind, torch.float32)
        self.policy = Policy(weights, model, FeatureCache(int(model.feature_cache_gb * 2**30)))
        self.backend: TrainingBackend = SingleDeviceBackend(self.policy, device, temperature, optim)

    def score(self, groups: list[Group], limit: MicroBatchLimit) -> PassResult:
        return self.backend.run_pass(groups, limit, objective=None)

    def update(
        self, groups: list[Group], limit: MicroBatchLimit, objective: Objective, learning_rate: float
    ) -> PassResult:
        """One optimizer step on one mini-batch."""
        result = self.backend.run_pass(groups, limit, objective)
        result.metrics["grad_norm"] = self.backend.apply_gradients(learning_rate)
        return result

    def save(self, folder: Path) -> None:
        self.backend.save(folder)

    def describe_device(self) -> str:
        return self.device.describe()
