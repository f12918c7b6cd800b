"""Packs a micro-batch, and takes this rank's sequence shard of it."""

from dataclasses import replace

from torch.distributed import ProcessGroup

from workers.models.attention.ulysses import local_shard
from workers.models.packed_model import PackedModel
from workers.models.packing import PackedBatch, pack
from workers.training.balance import MicroBatch, dummy_group
from workers.training.blank_image import with_an_image
from workers.upload import upload


def local_batch(batch: MicroBatch, root: PackedModel, sequence_ranks: ProcessGroup | None) -> PackedBatch:
    """Returns what this rank computes, with dummy inputs where needed to pass the same FSDP modules as the others."""
    packed = pack(batch.groups or [dummy_group(root.family)], "cpu", root.layouts)
    if sequence_ranks is not None:
        packed = local_shard(packed, sequence_ranks, root.family)
    if batch.any_rank_has_images:
        packed = replace(packed, inputs=with_an_image(packed.inputs, root.images))
    return upload(packed, root.device.kind)
