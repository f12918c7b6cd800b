"""Brings the engine's weights up to the actor's, a bounded bucket at a time."""

import math
from typing import Any

from trainer.job import Job
from trainer.model_group import ModelGroup
from workers.actor import ActorWorker
from workers.batch import TokenScores
from workers.buckets import buckets
from workers.cluster.group import Executor, WorkerGroup
from workers.rollout.native import NativeEngine


class WeightSync:
    def __init__(self, job: Job, actor: ModelGroup[TokenScores], engine: WorkerGroup[Any], executor: Executor) -> None:
        self.actor = actor
        self.engine = engine
        self.share = executor.share
        self.outline = job.models["actor"]
        megabytes = job.config.actor_rollout_ref.rollout.checkpoint_engine.update_weights_bucket_megabytes
        self.bucket_elements = megabytes * 2**20 / actor.spec.device.compute_dtype.itemsize
        self._version_sent = actor.version

    def __call__(self) -> None:
        """A frozen tensor is sent only if the engine lacks it."""
        needed = set().union(*self.engine.broadcast(NativeEngine.missing_weights))
        if self._version_sent != self.actor.version:
            needed.update(self.outline.trained)
        sizes = {name: math.prod(shape) for name, shape in self.outline.shapes.items() if name in needed}
        for names in buckets(sizes, self.bucket_elements):
            if self.engine.pool is self.actor.workers.pool:
                self.engine.broadcast(NativeEngine.pull_weights, names)
            else:
                bucket = self.actor.workers.broadcast(ActorWorker.export_weights, names)[0]
                self.engine.broadcast(NativeEngine.load_weights, self.share(bucket))
        self._version_sent = self.actor.version
