"""Turns a micro-batch into the row that this rank computes."""

from dataclasses import replace

from torch.distributed import ProcessGroup

from workers.batch import VisionInput
from workers.models.attention.ulysses import local_shard
from workers.models.packed_model import PackedModel
from workers.models.packing import PackedBatch, pack
from workers.object_ref import LocalRef
from workers.training.balance import MicroBatch, dummy_group


def local_batch(batch: MicroBatch, root: PackedModel, sequence_ranks: ProcessGroup | None) -> PackedBatch:
    """Every rank's row passes the same sharded modules, forward and backward, whatever it holds."""
    row = pack(batch.groups or [dummy_group(root.family)], root.device.kind, root.uses_flash)
    if sequence_ranks is not None:
        row = local_shard(row, sequence_ranks, root.family)
    if batch.any_rank_has_images and not row.inputs.images and "aligner" not in root.images.cached_parts:
        # None of its tokens is used, so its gradient is zero.
        piece = root.family.blank()
        blank = VisionInput("blank", piece.grid, LocalRef(piece.pixels.numpy()))
        row = replace(row, inputs=replace(row.inputs, images=(blank,), image_tokens=range(0)))
    return row
