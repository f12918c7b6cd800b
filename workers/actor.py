"""The actor role: the policy that trains."""

from torch import Tensor

from conf.schema import OptimConfig
from workers.batch import TokenScores
from workers.cluster.host import Host
from workers.model_worker import ModelWorker
from workers.models.policy import Policy
from workers.rank import ModelSpec, Rank
from workers.training.fsdp.backend import FSDPBackend


class ActorWorker(ModelWorker[TokenScores]):
    def __init__(self, host: Host, spec: ModelSpec, optim: OptimConfig, temperature: float) -> None:
        self.rank, source = Rank.of(host), spec.source()
        self.policy = Policy(source, self.rank.features, spec.device, temperature)
        self.backend = FSDPBackend(self.policy, source, spec, self.rank, optim)

    def export_weights(self, names: list[str]) -> dict[str, Tensor]:
        """For an engine in another pool. All ranks gather, and the first answers."""
        gathered = self.backend.gather(names)
        # Copied: a view would be sent with all of the memory behind it.
        return {name: tensor.to("cpu", copy=True) for name, tensor in gathered.items() if self.rank.index == 0}
