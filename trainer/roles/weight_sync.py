"""Brings the engine's weights up to the actor's, a bounded bucket at a time."""

import math
from typing import Any

from trainer.roles.engine_setup import EngineSetup
from trainer.roles.model_group import ModelWorkerGroup
from workers.actor import ActorWorker
from workers.batch import TokenLogProbs
from workers.buckets import buckets
from workers.cluster.group import WorkerGroup, together
from workers.rank import RankContext
from workers.rollout.engine import Engine


def init_weight_update_group(actor: WorkerGroup[RankContext], engine: WorkerGroup[RankContext]) -> None:
    """Joins the actor's first rank and all of the engine's in one collective."""
    addresses = [actor.broadcast(RankContext.address)[0], *engine.broadcast(RankContext.address)]
    point = actor.broadcast(RankContext.open_store, addresses)[0]
    assert point
    senders = [0, *[None] * (len(actor.pool) - 1)]
    together(
        actor.each(RankContext.join_weight_update_group, senders, point, len(addresses)),
        engine.each(RankContext.join_weight_update_group, range(1, len(addresses)), point, len(addresses)),
    )


class WeightSync:
    def __init__(self, plan: EngineSetup, actor: ModelWorkerGroup[TokenLogProbs], engine: WorkerGroup[Any]) -> None:
        self.plan = plan
        self.actor = actor
        self.engine = engine
        self._version_sent = actor.version

    def __call__(self) -> None:
        """A frozen tensor is sent only if the engine lacks it."""
        actor, engine = self.actor.workers, self.engine
        needed = set().union(*engine.broadcast(Engine.missing_weights))
        if self._version_sent != self.actor.version:
            needed |= self.plan.changing
        itemsize = self.actor.spec.device.compute_dtype.itemsize
        sizes = {name: math.prod(shape) * itemsize for name, shape in self.plan.shapes.items() if name in needed}
        for names in buckets(sizes, self.plan.bucket_bytes):
            if engine.pool is actor.pool:
                engine.broadcast(Engine.pull_weights, names)
            else:
                together(
                    actor.each(ActorWorker.send_weights, [names] * len(actor.pool)),
                    engine.each(Engine.receive_weights, [names] * len(engine.pool)),
                )
        engine.broadcast(Engine.wake_up)
        self._version_sent = self.actor.version
