"""The actor role: the policy that trains."""

from torch import Tensor

from conf.actor_schema import OptimConfig
from workers.batch import TokenLogProbs
from workers.cluster.worker_process import WorkerProcess
from workers.model_worker import ModelWorker
from workers.models.loading.safetensors_reader import adapter_names, merge_adapter
from workers.rank import RankContext
from workers.specs.model import ModelSpec
from workers.training.factory import open_backend


class ActorWorker(ModelWorker[TokenLogProbs]):
    """Computes log-probs, trains the policy, and supplies its weights to the rollout engine."""

    def __init__(
        self,
        worker_process: WorkerProcess,
        spec: ModelSpec,
        optim: OptimConfig,
        temperature: float,
        merged_scales: dict[str, float],
    ) -> None:
        """Loads the policy. `merged_scales` has the LoRA scale of each layer that the engine wants merged."""
        self.rank = RankContext.of(worker_process)
        self.backend = open_backend(spec, self.rank, optim, temperature)
        self._merged = merged_scales

    def weights_for_engine(self, names: list[str]) -> dict[str, Tensor]:
        """Returns the named weights unsharded on every rank, with LoRA adapters merged where the engine needs that."""
        bucket = self.backend.gather(names)
        for name, weight in bucket.items():
            if (layer := name.removesuffix(".weight")) in self._merged:
                down, up = self.backend.gather(adapter_names(layer)).values()
                bucket[name] = merge_adapter(weight, down, up, self._merged[layer]).to(weight.dtype)
        return bucket

    def send_weights(self, names: list[str]) -> None:
        """Broadcasts the named weights to an engine in another pool. All ranks gather them, and rank 0 sends."""
        bucket = self.weights_for_engine(names)
        if self.rank.index == 0:
            self.rank.weight_update_group.send(bucket.values())
