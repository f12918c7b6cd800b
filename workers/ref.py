"""The reference role: the starting checkpoint, never trained."""

from collections.abc import Sequence

from workers.batch import TokenLogProbs
from workers.cluster.worker_process import WorkerProcess
from workers.model_worker import ModelWorker
from workers.object_ref import ObjectRef
from workers.rank import RankContext
from workers.specs.model import ModelSpec
from workers.training.balance import MicroBatch
from workers.training.factory import open_backend


class RefWorker(ModelWorker[TokenLogProbs]):
    def __init__(self, worker_process: WorkerProcess, spec: ModelSpec, temperature: float) -> None:
        # What the actor keeps frozen is the same here, so a colocated one's cached features are ours too.
        self.backend = open_backend(spec, RankContext.of(worker_process), None, temperature)


class LoraRefWorker(ModelWorker[TokenLogProbs]):
    """Under LoRA: the colocated actor's own model, with its adapters off."""

    def __init__(self, worker_process: WorkerProcess) -> None:
        self.backend, self.policy = (
            worker_process.workers["actor"].backend,
            worker_process.workers["actor"].backend.root,
        )

    def infer(self, batches: ObjectRef[Sequence[MicroBatch]]) -> list[TokenLogProbs]:
        from workers.models.loading.lora import adapters_off  # PEFT takes seconds to import.

        with adapters_off(self.policy):
            return super().infer(batches)
