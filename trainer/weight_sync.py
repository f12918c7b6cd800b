"""Brings the engine's weights up to the actor's, a bounded bucket at a time."""

import math
from typing import Any

from trainer.engine_plan import EnginePlan
from trainer.model_group import ModelGroup
from workers.actor import ActorWorker
from workers.batch import TokenScores
from workers.buckets import buckets
from workers.cluster.group import WorkerGroup, together
from workers.rank import Rank
from workers.rollout.engine import Engine


def link_pools(actor: WorkerGroup[Rank], engine: WorkerGroup[Rank]) -> None:
    """Joins the actor's first rank and all of the engine's in one collective."""
    addresses = [actor.broadcast(Rank.address)[0], *engine.broadcast(Rank.address)]
    point = actor.broadcast(Rank.open_meeting_point, addresses)[0]
    assert point
    senders = [0, *[None] * (len(actor.pool) - 1)]
    together(
        actor.each(Rank.join_link, senders, point, len(addresses)),
        engine.each(Rank.join_link, range(1, len(addresses)), point, len(addresses)),
    )


class WeightSync:
    def __init__(self, plan: EnginePlan, actor: ModelGroup[TokenScores], engine: WorkerGroup[Any]) -> None:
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
        engine.broadcast(Engine.make_ready)
        self._version_sent = self.actor.version
