"""A scalar-head model that reads the actor's tokens and pixels, and so computes each prompt once per group."""

import torch
from torch import Tensor

from workers.batch import TokenValues
from workers.cluster.worker_process import WorkerProcess
from workers.model_worker import ModelWorker
from workers.models.families.any_model import SCORE_HEAD
from workers.models.loading.builder import VALUE_HEAD, ModelBuilder
from workers.models.loading.pretrained import PretrainedCheckpoint
from workers.models.value_model import ValueModel
from workers.rank import RankContext
from workers.reward_model.checkpoint import PATH_KEY
from workers.specs.model import ModelSpec
from workers.training.fsdp.backend import FSDPBackend


class RewardModelBuilder(ModelBuilder):
    """Builds a critic's model whose value head is the checkpoint's `score` head."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(
            spec.config, spec.seed, True, PretrainedCheckpoint(spec.config.path, PATH_KEY, spec.config.family)
        )
        self.key = "reward_model.model"  # Messages add `.path`, which gives the older name of `PATH_KEY`.

    def read(self, name: str, shape: torch.Size, first_axis: slice = slice(None)) -> Tensor:
        stored, weights = name.replace(VALUE_HEAD, SCORE_HEAD), self.pretrained.weights
        if stored == f"{SCORE_HEAD}.bias" and stored not in weights.shapes:
            return torch.zeros(shape)[first_axis]
        return weights.read(stored, first_axis)


class GroupedRewardWorker(ModelWorker[TokenValues]):
    """Computes the head's output before each response token, with a frozen model that is sharded like the reference."""

    def __init__(self, worker_process: WorkerProcess, spec: ModelSpec) -> None:
        rank, builder = RankContext.of(worker_process), RewardModelBuilder(spec)
        self.backend = FSDPBackend(ValueModel(builder, rank.features, spec.device), builder, spec, rank, None)
