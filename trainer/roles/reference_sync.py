"""Moves the reference model towards the actor, under `ref.sync_ref_model`."""

import math

from trainer.job import Job
from trainer.roles.model_group import ModelWorkerGroup
from workers.buckets import buckets
from workers.ref import RefWorker


class ReferenceSync:
    """Mixes the actor's trained weights into a colocated reference's, in buckets of bounded size."""

    def __init__(self, job: Job, ref: ModelWorkerGroup) -> None:
        roles, model = job.config.actor_rollout_ref, job.models["actor"]
        self.ref, self.config = ref, roles.ref
        itemsize = ref.spec.device.compute_dtype.itemsize
        sizes = {name: math.prod(model.shapes[name]) * itemsize for name in model.trained}
        self.buckets = list(buckets(sizes, roles.rollout.checkpoint_engine.update_weights_bucket_megabytes * 2**20))

    def is_due(self, step: int) -> bool:
        return step % self.config.ref_model_sync_steps == 0

    def __call__(self) -> None:
        for names in self.buckets:
            self.ref.workers.broadcast(RefWorker.move_towards_actor, names, self.config.ref_model_mixup_alpha)
        self.ref.version += 1
