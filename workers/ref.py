"""The reference role: the starting checkpoint, never trained."""

from collections.abc import Sequence

from workers.batch import TokenScores
from workers.cluster.host import Host
from workers.cluster.shared import Shared
from workers.model_worker import ModelWorker
from workers.rank import ModelSpec, Rank
from workers.training.backends import open_backend
from workers.training.balance import MicroBatch


class RefWorker(ModelWorker[TokenScores]):
    def __init__(self, host: Host, spec: ModelSpec, temperature: float) -> None:
        # What the actor keeps frozen is the same here, so a colocated one's cached features are ours too.
        self.backend = open_backend(spec, Rank.of(host), None, temperature)


class BaseOfActor(ModelWorker[TokenScores]):
    """Under LoRA: the colocated actor's own model, with its adapters off."""

    def __init__(self, host: Host) -> None:
        self.backend, self.policy = host.workers["actor"].backend, host.workers["actor"].backend.root

    def score(self, batches: Shared[Sequence[MicroBatch]]) -> list[TokenScores]:
        from workers.models.lora import adapters_off  # PEFT takes seconds to import.

        with adapters_off(self.policy):
            return super().score(batches)
