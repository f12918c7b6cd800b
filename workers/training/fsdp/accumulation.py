"""Puts off FSDP's communication until the last micro-batch of an update."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch.distributed.fsdp import FSDPModule

from workers.models.packed_model import PackedModel
from workers.specs.model import ModelSpec
from workers.training.balance import MicroBatch


def accumulating(
    batches: Sequence[MicroBatch], root: PackedModel, units: Sequence[FSDPModule], spec: ModelSpec, ranks: int
) -> Iterator[MicroBatch]:
    """Yields an update's micro-batches, and before each tells the FSDP units what its backward pass may leave out."""
    has_images = any(batch.any_rank_has_images for batch in batches)
    if not has_images:  # The tower will not run, and FSDP cannot put off the gradient of a unit that never has.
        blocks: Any = root.family.layers(root.model)[0]
        units = [unit for unit in units if unit not in blocks]
    no_sync, no_all_reduce = bool(spec.fsdp.use_no_sync_for_gradient_accumulation), spec.defers_all_reduce(ranks)
    for number, batch in enumerate(batches, 1):
        is_last = number == len(batches)
        for unit in units:
            unit.set_reshard_after_backward(is_last or spec.reshards(ranks), recurse=False)
            unit.set_requires_gradient_sync(is_last or not no_sync, recurse=False)
            unit.set_requires_all_reduce(is_last or not no_all_reduce, recurse=False)
        # FSDP completes a sum that it has put off only if the same weights get a gradient in every micro-batch.
        yield replace(batch, any_rank_has_images=has_images) if units and (no_sync or no_all_reduce) else batch
