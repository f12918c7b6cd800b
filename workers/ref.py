"""The reference role: the pretrained model, which gets no gradient."""

from collections.abc import Sequence

import numpy as np

from workers.batch import TokenLogProbs
from workers.cluster.worker_process import WorkerProcess
from workers.model_worker import ModelWorker
from workers.object_ref import ObjectRef
from workers.rank import RankContext
from workers.specs.model import ModelSpec
from workers.training.balance import MicroBatch
from workers.training.factory import open_backend


class RefWorker(ModelWorker[TokenLogProbs]):
    """Computes reference log-probs with a frozen copy of the model."""

    def __init__(self, worker_process: WorkerProcess, spec: ModelSpec, temperature: float) -> None:
        # The actor's frozen vision tower equals this model's, so colocated roles use one feature cache.
        self.backend = open_backend(spec, RankContext.of(worker_process), None, temperature)
        self.worker_process = worker_process

    def move_towards_actor(self, names: list[str], share: float) -> None:
        """Mixes the colocated actor's named weights into this model's.

        No cached feature goes stale, since only the parts that the actor does not train are cached.
        """
        self.backend.rank.acquire_device(self.backend)  # The actor offloads before it gathers, as in weight sync.
        self.backend.move_towards(self.worker_process.workers["actor"].backend.gather(names), share)


class LoraRefWorker(ModelWorker[TokenLogProbs]):
    """Computes reference log-probs with the colocated actor's model, by switching its LoRA adapters off."""

    def __init__(self, worker_process: WorkerProcess) -> None:
        self.backend = worker_process.workers["actor"].backend

    def infer(self, batches: ObjectRef[Sequence[MicroBatch]]) -> list[np.ndarray]:
        from workers.models.loading.lora import adapters_off  # PEFT takes seconds to import.

        with adapters_off(self.backend.hf_model):
            return super().infer(batches)
