"""The driver's side of the actor, the reference or the critic: deals out a pass, and puts its results back in order."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic

from trainer.roles.routing_replay import with_routes, without_routes
from workers.batch import Group, Objective, Output
from workers.cluster.group import Launcher, WorkerGroup
from workers.model_worker import ModelWorker
from workers.models.families.base import Grid
from workers.models.packing import packed_length
from workers.object_ref import ObjectRef
from workers.specs.model import ModelSpec
from workers.training.balance import MicroBatch, dispatch
from workers.training.micro_batches import MicroBatchLimit


@dataclass(frozen=True)
class PassResult(Generic[Output]):
    outputs: list[Output]  # One per response, in order, each [1, at least its length].
    tokens: int  # How many went through the decoder.


@dataclass(frozen=True)
class UpdateResult(PassResult[Output]):
    """Its outputs are those from before the step."""

    metrics: dict[str, float]  # The objective's, with `loss` and the unclipped `grad_norm`.
    applied: bool  # False if the loss or the gradient was not finite; then no weight or moment changed.
    micro_batches: list[list[Group]]  # As they were computed: a split group has its prompt in each part.
    cache_misses: list[Grid]  # Of the images that a frozen tower computed, on any rank.


class ModelWorkerGroup(Generic[Output]):
    def __init__(
        self,
        workers: WorkerGroup[Any],
        spec: ModelSpec,
        executor: Launcher,
        score_limit: MicroBatchLimit,
        update_limit: MicroBatchLimit,
        replays: bool = False,
    ) -> None:
        """Unless it `replays`, the model's routers choose for themselves."""
        self.replays = replays
        self.workers = workers
        self.spec = spec
        self.share = executor.share
        self.score_limit = score_limit
        self.update_limit = update_limit
        self.version = 0  # Goes up whenever the weights may have changed.

    def infer(self, groups: list[Group]) -> PassResult[Output]:
        dispatched = self._dispatch(groups, self.score_limit)
        return self._join(dispatched, self.workers.each(ModelWorker.infer, self._shared(dispatched))())

    def infer_and_record_routes(self, groups: list[Group], layers: int) -> tuple[PassResult[Output], list[Group]]:
        """Also the groups again, with the experts that this pass chose."""
        dispatched = self._dispatch(groups, self.score_limit)
        outputs, routes = zip(
            *self.workers.each(ModelWorker.infer_and_record_routes, self._shared(dispatched))(), strict=True
        )
        return self._join(dispatched, outputs), with_routes(groups, dispatched, routes, layers)

    def update(self, groups: list[Group], objective: Objective[Output], lr: float) -> UpdateResult[Output]:
        dispatched = self._dispatch(groups, self.update_limit)
        updates = self.workers.each(ModelWorker.update, self._shared(dispatched), self.share(objective), lr)()
        self.version += 1
        metrics: dict[str, float] = defaultdict(float, grad_norm=updates[0].grad_norm)
        for update in updates[self._reporting]:
            for name, share in update.shares.items():
                metrics[name] += share
        joined = self._join(dispatched, [update.outputs for update in updates])
        computed = [batch.groups for batches in dispatched[self._reporting] for batch in batches]
        cache_misses = [grid for update in updates for grid in update.cache_misses]
        return UpdateResult(joined.outputs, joined.tokens, dict(metrics), updates[0].applied, computed, cache_misses)

    def save(self, folder: Path, with_optimizer: bool) -> None:
        self.workers.broadcast(ModelWorker.save, folder, with_optimizer)

    def load(self, folder: Path) -> None:
        self.workers.broadcast(ModelWorker.load, folder)
        self.version += 1

    def _dispatch(self, groups: list[Group], limit: MicroBatchLimit) -> list[list[MicroBatch]]:
        """By rank. Neighbours that split a row get the same micro-batches, and add up their token budgets."""
        spec, size = self.spec, self.spec.ranks_per_micro_batch
        limit = replace(limit, tokens=limit.tokens * spec.sequence_size)
        groups = groups if self.replays else list(map(without_routes, groups))
        dispatched = dispatch(groups, len(self.workers.pool) // size // spec.stages, limit, spec.config.share_prefix)
        return [batches for batches in dispatched for _ in range(size)] * spec.stages

    def _shared(self, dispatched: list[list[MicroBatch]]) -> list[ObjectRef[list[MicroBatch]]]:
        """What several ranks get is stored once."""
        stored = {key: self.share(batches) for key, batches in {id(own): own for own in dispatched}.items()}
        return [stored[id(batches)] for batches in dispatched]

    @property
    def _reporting(self) -> slice:
        """One rank of the last stage for each row."""
        return slice(-len(self.workers.pool) // self.spec.stages, None, self.spec.ranks_per_micro_batch)

    def _join(self, dispatched: list[list[MicroBatch]], outputs: Sequence[list[Output]]) -> PassResult[Output]:
        by_response, tokens = {}, 0
        for batches, of_rank in list(zip(dispatched, outputs, strict=True))[self._reporting]:
            for batch, output in zip((batch for batch in batches if batch.groups), of_rank, strict=True):
                tokens += sum(map(packed_length, batch.groups))
                for row, response in enumerate(batch.responses):
                    by_response[response] = type(output)(*(tensor[row, None] for tensor in output))
        return PassResult([by_response[response] for response in range(len(by_response))], tokens)
