"""The reference role: the starting checkpoint, never trained."""

from collections.abc import Sequence

from workers.batch import TokenScores
from workers.cluster.host import Host
from workers.model_worker import ModelWorker
from workers.models.policy import Policy
from workers.rank import ModelSpec, Rank
from workers.training.balance import MicroBatch
from workers.training.fsdp.backend import FSDPBackend


class RefWorker(ModelWorker[TokenScores]):
    def __init__(self, host: Host, spec: ModelSpec, temperature: float) -> None:
        rank, source = Rank.of(host), spec.source()
        # What the actor keeps frozen is the same here, so a colocated one's cached features are ours too.
        self.backend = FSDPBackend(Policy(source, rank.features, spec.device, temperature), source, spec, rank, None)


class BaseOfActor(ModelWorker[TokenScores]):
    """Under LoRA: the colocated actor's own model, with its adapters off."""

    def __init__(self, host: Host) -> None:
        self.backend, self.policy = host.workers["actor"].backend, host.workers["actor"].policy

    def score(self, batches: Sequence[MicroBatch]) -> list[TokenScores]:
        from workers.models.lora import adapters_off  # PEFT takes seconds to import.

        with adapters_off(self.policy):
            return super().score(batches)
