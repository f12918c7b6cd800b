"""The driver's handle on the actor, the reference or the critic: it dispatches a batch and collects the outputs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainer.roles.routing_replay import with_routes
from workers.batch import Group, Objective, Response
from workers.cluster.group import Pending, WorkerGroup, WorkerLauncher
from workers.model_worker import ModelWorker
from workers.models.families.base import Grid
from workers.models.packing import packed_length
from workers.models.policy import Head
from workers.object_ref import ObjectRef
from workers.specs.model import ModelSpec
from workers.training.balance import MicroBatch, dispatch
from workers.training.micro_batches import MicroBatchLimit

# The micro-batches of each data-parallel rank.
Dispatched = list[list[MicroBatch]]

_NOT_SENT = np.zeros(0)


@dataclass(frozen=True)
class InferResult:
    """The result of a forward pass over a batch."""

    # One array for each response, in order. It is [2, tokens] of log-probs and entropy, or [1, tokens] of values.
    outputs: list[np.ndarray]
    tokens: int  # How many tokens went through the decoder.


@dataclass(frozen=True)
class UpdateResult(InferResult):
    """The result of an optimizer step. Its outputs are those of the weights before the step."""

    metrics: dict[str, float]  # The objective's metrics, with `loss` and the unclipped `grad_norm`.
    applied: bool  # False if the loss or the gradient was not finite; then no weight or moment changed.
    micro_batches: list[list[Group]]  # As they were computed: each part of a split group has the prompt.
    cache_misses: list[Grid]  # The images that a frozen vision tower had to compute, on any rank.


class ModelWorkerGroup:
    """Runs forward passes and optimizer steps on all ranks of one model."""

    def __init__(
        self,
        workers: WorkerGroup[Any],
        spec: ModelSpec,
        executor: WorkerLauncher,
        infer_limit: MicroBatchLimit,
        update_limit: MicroBatchLimit,
        replays_routes: bool = False,
        quadratic_share: float = 1.0,
    ) -> None:
        """Wraps one model's workers. Recorded experts are sent to them only if `replays_routes` is set.

        `quadratic_share` is the decoder's, by which the groups' work is estimated.
        """
        self.workers = workers
        self.spec = spec
        self.executor = executor
        self.infer_limit = infer_limit
        self.update_limit = update_limit
        self.replays_routes = replays_routes
        self.quadratic_share = quadratic_share
        self.version = 0  # It goes up whenever the weights may have changed.

    def infer(self, groups: list[Group]) -> InferResult:
        """Computes each response's log-probs and entropy, or a critic's values, without gradient."""
        return self.submit_infer(groups)()

    def submit_infer(self, groups: list[Group]) -> Pending[InferResult]:
        """Starts `infer`, and returns a function that waits for its result."""
        dispatched = self._dispatch(groups, self.infer_limit)
        outputs = self.workers.each(ModelWorker.infer, self._put(dispatched))
        return lambda: collect(dispatched, outputs()[self._output_ranks])

    def infer_and_record_routes(self, groups: list[Group]) -> tuple[InferResult, list[Group]]:
        """Runs `infer`, and also returns the groups with the experts that the routers chose."""
        dispatched = self._dispatch(groups, self.infer_limit)
        results = self.workers.each(ModelWorker.infer_and_record_routes, self._put(dispatched))()
        outputs, routes = zip(*results, strict=True)
        routed = with_routes(groups, self._for_every_rank(dispatched), routes)
        return collect(dispatched, outputs[self._output_ranks]), routed

    def update(self, groups: list[Group], objective: Objective[Any], lr: float) -> UpdateResult:
        """Takes one optimizer step. Each micro-batch is sent only its own responses' part of the objective."""
        dispatched = [
            [_with_objective(batch, objective.select(batch.responses)) for batch in batches]
            for batches in self._dispatch(groups, self.update_limit)
        ]
        updates = self.workers.each(ModelWorker.update, self._put(dispatched), lr)()
        self.version += 1
        metrics: dict[str, float] = defaultdict(float, grad_norm=updates[0].grad_norm)
        for update in updates[self._output_ranks]:
            for name, term in update.metrics.items():
                metrics[name] += term
        inferred = collect(dispatched, [update.outputs for update in updates[self._output_ranks]])
        computed = [batch.groups for batches in dispatched for batch in batches]
        misses = [grid for update in updates for grid in update.cache_misses]
        return UpdateResult(inferred.outputs, inferred.tokens, dict(metrics), updates[0].applied, computed, misses)

    def save(self, folder: Path, with_optimizer: bool) -> dict[Path, str]:
        """Saves the model, and returns the checksums that the ranks computed as they wrote their files."""
        by_rank = self.workers.broadcast(ModelWorker.save, folder, with_optimizer)
        return {file: checksum for checksums in by_rank for file, checksum in checksums.items()}

    def load(self, folder: Path) -> None:
        self.workers.broadcast(ModelWorker.load, folder)
        self.version += 1

    def _dispatch(self, groups: list[Group], limit: MicroBatchLimit) -> Dispatched:
        spec = self.spec
        # Ranks that shard a sequence add up their token budgets.
        limit = replace(limit, tokens=limit.tokens * spec.sequence_size)
        data_ranks = len(self.workers.pool) // spec.ranks_per_micro_batch // spec.stages
        inputs = list(map(self._model_inputs, groups))
        return dispatch(inputs, data_ranks, limit, spec.config.share_prefix, self.quadratic_share)

    def _model_inputs(self, group: Group) -> Group:
        """Returns the group with only what a rank reads: token ids, loss masks, images and any experts to replay."""
        replays = self.replays_routes
        responses = (
            Response(own.token_ids, _NOT_SENT, own.loss_mask, False, own.experts if replays else None, own.images)
            for own in group.responses
        )
        return Group(group.prompt if replays else replace(group.prompt, experts=None), tuple(responses))

    def _put(self, dispatched: Dispatched) -> list[ObjectRef[list[MicroBatch]]]:
        """Stores each data-parallel rank's micro-batches once, and returns the reference that each rank gets."""
        return self._for_every_rank(list(map(self.executor.share, dispatched)))

    def _for_every_rank(self, per_data_rank: list[Any]) -> list[Any]:
        """Repeats each data-parallel rank's item for its tensor-, sequence- and pipeline-parallel ranks."""
        return [item for item in per_data_rank for _ in range(self.spec.ranks_per_micro_batch)] * self.spec.stages

    @property
    def _output_ranks(self) -> slice:
        """Selects one rank of the last pipeline stage for each data-parallel rank."""
        return slice(-len(self.workers.pool) // self.spec.stages, None, self.spec.ranks_per_micro_batch)


def _with_objective(batch: MicroBatch, objective: Objective[Any]) -> MicroBatch:
    return replace(batch, objective=objective, head=objective if isinstance(objective, Head) else None)


def collect(dispatched: Dispatched, outputs: Sequence[list[np.ndarray]]) -> InferResult:
    """Cuts the micro-batches' outputs into responses, and puts those back in the batch's order."""
    by_response: dict[int, np.ndarray] = {}
    tokens = 0
    for batches, rank_outputs in zip(dispatched, outputs, strict=True):
        for batch, output in zip((batch for batch in batches if batch.groups), rank_outputs, strict=True):
            tokens += sum(map(packed_length, batch.groups))
            ends = np.cumsum(batch.response_lengths)
            by_response.update(zip(batch.responses, np.split(output, ends[:-1], axis=1), strict=True))
    return InferResult([by_response[response] for response in range(len(by_response))], tokens)
