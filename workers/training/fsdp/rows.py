"""Turns a micro-batch into the row that this rank computes."""

from dataclasses import replace

from torch.distributed import ProcessGroup

from workers.batch import VisionInput
from workers.cluster.shared import Local
from workers.models.group_model import GroupModel
from workers.models.packing import PackedRow, pack
from workers.models.ulysses import own_stretch
from workers.training.balance import MicroBatch, filler


def own_row(batch: MicroBatch, root: GroupModel, sequence_ranks: ProcessGroup | None) -> PackedRow:
    """Every rank's row passes the same sharded modules, forward and backward, whatever it holds."""
    row = pack(batch.groups or [filler(root.family)], root.device.kind, root.uses_flash)
    if sequence_ranks is not None:
        row = own_stretch(row, sequence_ranks, root.family)
    if batch.any_rank_has_images and not row.inputs.images and "aligner" not in root.images.cached_parts:
        # None of its tokens is used, so its gradient is zero.
        piece = root.family.blank()
        blank = VisionInput("blank", piece.grid, Local(piece.pixels.numpy()))
        row = replace(row, inputs=replace(row.inputs, images=(blank,), image_tokens=range(0)))
    return row
