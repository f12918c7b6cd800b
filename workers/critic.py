"""The critic role: PPO's value function."""

from conf.actor_schema import OptimConfig
from workers.batch import TokenValues
from workers.cluster.worker_process import WorkerProcess
from workers.model_worker import ModelWorker
from workers.rank import RankContext
from workers.specs.model import ModelSpec
from workers.training.factory import open_backend


class CriticWorker(ModelWorker[TokenValues]):
    """Computes a value for each response token, and trains the value model."""

    def __init__(self, worker_process: WorkerProcess, spec: ModelSpec, optim: OptimConfig) -> None:
        self.backend = open_backend(spec, RankContext.of(worker_process), optim, temperature=1.0)
