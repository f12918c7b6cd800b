"""The critic role: PPO's value function."""

from conf.schema import OptimConfig
from workers.batch import TokenValues
from workers.cluster.host import Host
from workers.model_worker import ModelWorker
from workers.models.value_model import ValueModel
from workers.rank import ModelSpec, Rank
from workers.training.fsdp.backend import FSDPBackend


class CriticWorker(ModelWorker[TokenValues]):
    def __init__(self, host: Host, spec: ModelSpec, optim: OptimConfig) -> None:
        rank, source = Rank.of(host), spec.source()
        self.backend = FSDPBackend(ValueModel(source, rank.features, spec.device), source, spec, rank, optim)
