"""Packs a micro-batch, and takes this rank's sequence shard of it."""

from dataclasses import replace

from torch.distributed import ProcessGroup

from workers.batch import VisionInput
from workers.models.attention.ulysses import local_shard
from workers.models.packed_model import PackedModel
from workers.models.packing import PackedBatch, pack
from workers.object_ref import LocalRef
from workers.training.balance import MicroBatch, dummy_group


def local_batch(batch: MicroBatch, root: PackedModel, sequence_ranks: ProcessGroup | None) -> PackedBatch:
    """Returns what this rank computes, with dummy inputs where needed to pass the same FSDP modules as the others."""
    packed = pack(batch.groups or [dummy_group(root.family)], root.device.kind, root.uses_flash)
    if sequence_ranks is not None:
        packed = local_shard(packed, sequence_ranks, root.family)
    if batch.any_rank_has_images and not packed.inputs.images and "aligner" not in root.images.cached_parts:
        # No token of the blank image is used, so its gradient is zero.
        piece = root.family.blank()
        blank = VisionInput("blank", piece.grid, LocalRef(piece.pixels.numpy()))
        packed = replace(packed, inputs=replace(packed.inputs, images=(blank,), image_tokens=range(0)))
    return packed
