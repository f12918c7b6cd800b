"""The actor role: the policy that trains."""

from torch import Tensor

from conf.schema import OptimConfig
from workers.batch import TokenScores
from workers.cluster.host import Host
from workers.model_worker import ModelWorker
from workers.models.policy import Policy
from workers.models.stored_weights import adapter_names, merge_adapter
from workers.rank import ModelSpec, Rank
from workers.training.fsdp.backend import FSDPBackend


class ActorWorker(ModelWorker[TokenScores]):
    def __init__(
        self, host: Host, spec: ModelSpec, optim: OptimConfig, temperature: float, merges_adapters: bool
    ) -> None:
        self.rank, source = Rank.of(host), spec.source()
        self.policy = Policy(source, self.rank.features, spec.device, temperature)
        self.backend = FSDPBackend(self.policy, source, spec, self.rank, optim)
        self._merged = source.adapters.scales(self.policy.model) if source.adapters and merges_adapters else {}

    def weights_for_engine(self, names: list[str]) -> dict[str, Tensor]:
        """Whole, on every rank."""
        bucket = self.backend.gather(names)
        for name, weight in bucket.items():
            if (layer := name.removesuffix(".weight")) in self._merged:
                down, up = self.backend.gather(adapter_names(layer)).values()
                bucket[name] = merge_adapter(weight, down, up, self._merged[layer]).to(weight.dtype)
        return bucket

    def send_weights(self, names: list[str]) -> None:
        """To an engine in another pool. All ranks gather, and the first sends."""
        bucket = self.weights_for_engine(names)
        if self.rank.index == 0:
            self.rank.link.send(bucket.values())
