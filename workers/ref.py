"""The reference role: the starting checkpoint, never trained."""

from conf.schema import ModelConfig
from workers.batch import Group, TokenScores
from workers.cluster.host import Host
from workers.device import Device
from workers.models.checkpoint import Checkpoint
from workers.models.policy import Policy
from workers.training.backend import PassResult, TrainingBackend
from workers.training.micro_batches import MicroBatchLimit
from workers.training.single_device import SingleDeviceBackend


class RefWorker:
    def __init__(self, host: Host, model: ModelConfig, device: Device, temperature: float) -> None:
        weights = Checkpoint(model.path).load_model(device.kind, device.compute_dtype)
        # What the actor keeps frozen is the same here, so its cached features are ours too.
        policy = Policy(weights, model, host.workers["actor"].policy.features, temperature).requires_grad_(False)
        self.backend: TrainingBackend[TokenScores] = SingleDeviceBackend(policy, device, optim=None)

    def score(self, groups: list[Group], limit: MicroBatchLimit) -> PassResult[TokenScores]:
        return self.backend.score(groups, limit)
