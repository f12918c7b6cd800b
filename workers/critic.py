"""The critic role: PPO's value function."""

from conf.schema import OptimConfig
from workers.batch import TokenValues
from workers.cluster.host import Host
from workers.model_worker import ModelWorker
from workers.rank import ModelSpec, Rank
from workers.training.backends import open_backend


class CriticWorker(ModelWorker[TokenValues]):
    def __init__(self, host: Host, spec: ModelSpec, optim: OptimConfig) -> None:
        self.backend = open_backend(spec, Rank.of(host), optim, temperature=1.0)
