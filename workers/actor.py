"""The actor role: the policy that trains."""

from torch import Tensor

from conf.schema import OptimConfig
from workers.batch import TokenScores
from workers.cluster.host import Host
from workers.model_worker import ModelWorker
from workers.models.stored_weights import adapter_names, merge_adapter
from workers.rank import ModelSpec, Rank
from workers.training.backends import open_backend


class ActorWorker(ModelWorker[TokenScores]):
    def __init__(
        self, host: Host, spec: ModelSpec, optim: OptimConfig, temperature: float, merged_scales: dict[str, float]
    ) -> None:
        """`merged_scales` has the layers whose adapters the engine wants merged."""
        self.rank = Rank.of(host)
        self.backend = open_backend(spec, self.rank, optim, temperature)
        self._merged = merged_scales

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
