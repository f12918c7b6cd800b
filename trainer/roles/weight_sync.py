"""Weight sync: copies the actor's weights to the rollout engine, in buckets of bounded size."""

import math
from typing import Any

from trainer.roles.engine_setup import EngineSetup
from trainer.roles.model_group import ModelWorkerGroup
from workers.actor import ActorWorker
from workers.buckets import buckets
from workers.cluster.group import WorkerGroup, wait_for_all
from workers.rank import RankContext
from workers.rollout.engine import Engine


def init_weight_update_group(actor: WorkerGroup[RankContext], engine: WorkerGroup[RankContext]) -> None:
    """Creates the process group in which the actor's rank 0 broadcasts weights to an engine in another pool."""
    addresses = [actor.broadcast(RankContext.address)[0], *engine.broadcast(RankContext.address)]
    store = actor.broadcast(RankContext.open_store, addresses)[0]
    assert store
    senders = [0, *[None] * (len(actor.pool) - 1)]
    wait_for_all(
        actor.each(RankContext.join_weight_update_group, senders, store, len(addresses)),
        engine.each(RankContext.join_weight_update_group, range(1, len(addresses)), store, len(addresses)),
    )


class WeightSync:
    """Brings the engine up to date when called: from the colocated actor directly, or by broadcast to another pool."""

    def __init__(self, setup: EngineSetup, actor: ModelWorkerGroup, engine: WorkerGroup[Any]) -> None:
        self.setup = setup
        self.actor = actor
        self.engine = engine
        self._version_sent = actor.version

    def __call__(self) -> None:
        """Sends the weights that have changed since the last call or that the engine lacks, and wakes the engine up."""
        actor, engine = self.actor.workers, self.engine
        needed = set().union(*engine.broadcast(Engine.missing_weights))
        if self._version_sent != self.actor.version:
            needed |= self.setup.changing
        itemsize = self.actor.spec.device.compute_dtype.itemsize
        sizes = {name: math.prod(shape) * itemsize for name, shape in self.setup.shapes.items() if name in needed}
        parts = list(buckets(sizes, self.setup.bucket_bytes))
        if engine.pool is actor.pool:
            for names in parts:
                engine.broadcast(Engine.pull_weights, names)
        elif parts:
            # Only the broadcast joins the pools, so the actor gathers the next bucket while the engine loads this one.
            wait_for_all(
                lambda: [actor.broadcast(ActorWorker.send_weights, names) for names in parts],
                lambda: [engine.broadcast(Engine.receive_weights, names) for names in parts],
            )
        engine.broadcast(Engine.wake_up)
        self._version_sent = self.actor.version
