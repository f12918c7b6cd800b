"""Shards a model that is still on the meta device with FSDP2, and loads each rank's shards."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from workers.device import dtype_named
from workers.liveness import progress
from workers.models.loading.builder import ModelBuilder, named_weights
from workers.models.packed_model import PackedModel
from workers.rank import RankContext
from workers.specs.model import ModelSpec

# At most this many elements of a file are mapped at once.
READ_ELEMENTS = 2**22


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's shard of a DTensor, or a plain tensor unchanged."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def shard(root: PackedModel, spec: ModelSpec, rank: RankContext) -> list[FSDPModule]:
    """Applies `fully_shard` to the model, and returns the FSDP units: each layer, and the root with the rest.

    The list is empty for a single rank that does without FSDP.
    """
    config, compute_dtype = spec.fsdp, spec.device.compute_dtype
    for weight in root.parameters():
        weight.data = weight.to(dtype_named(config.model_dtype) if weight.requires_grad else compute_dtype)
    if not spec.uses_fsdp(rank.size, trains=any(weight.requires_grad for weight in root.parameters())):
        return []

    settings: dict[str, Any] = {
        "mesh": rank.mesh("shard", spec.shard_size(rank.size)),
        # Inputs are in the right types already, and rotary tables of the tower must stay in fp32.
        "mp_policy": MixedPrecisionPolicy(
            compute_dtype, dtype_named(config.mixed_precision.reduce_dtype), cast_forward_inputs=False
        ),
        "offload_policy": CPUOffloadPolicy(spec.device.kind != "cpu") if config.offload_policy else OffloadPolicy(),
    }
    tower_blocks, decoder_layers = root.family.layers(root.model)
    # Parts whose features are cached stay unsharded: they run only on a rank's cache misses, and every rank must
    # call a sharded module equally often.
    parts = root.family.parts(root.model)
    unsharded = {weight for part in root.images.cached_parts for weight in parts[part]}
    units = []
    for stack in (decoder_layers,) if root.images.cached_parts else (tower_blocks, decoder_layers):
        layers = [fully_shard(layer, reshard_after_forward=spec.reshards(rank.size), **settings) for layer in stack]
        if config.forward_prefetch:
            for layer, following in itertools.pairwise(layers):
                layer.set_modules_to_forward_prefetch([following])
        units += layers
    # The embedding and the head are both in the root, so their weights can stay tied.
    units.append(fully_shard(root, reshard_after_forward=False, ignored_params=unsharded, **settings))
    for unit in units:
        # The objective has divided by the whole mini-batch's totals, so gradients add up.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
    return units


@torch.no_grad()
def fill(root: PackedModel, builder: ModelBuilder, spec: ModelSpec) -> None:
    """Allocates the weights and loads their initial values. Each rank reads only its shard, a block at a time."""
    for name, weight in named_weights(root.model).items():
        is_sharded = isinstance(weight, DTensor)
        device = "cpu" if is_sharded and spec.fsdp.offload_policy else spec.device.kind
        # The tensor is swapped in place, since FSDP and a tied module refer to this very object.
        torch.utils.swap_tensors(weight, nn.Parameter(torch.empty_like(weight, device=device), weight.requires_grad))
        local_shard, offset = local(weight), shard_offset(weight)
        block_size = max(1, READ_ELEMENTS * len(weight) // weight.numel())
        for start in range(0, len(local_shard), block_size):
            target = local_shard[start : start + block_size]
            target.copy_(builder.read(name, weight.shape, slice(offset + start, offset + start + len(target))))
            progress.tick()
    for buffer in root.buffers():
        buffer.data = buffer.to(spec.device.kind)


def shard_offset(weight: Tensor) -> int:
    """Returns where this rank's shard starts on the weight's first axis.

    FSDP splits that axis as `torch.chunk` does, so the last ranks may get less, or nothing.
    """
    if not isinstance(weight, DTensor):
        return 0
    ranks = weight.device_mesh.get_group("shard")
    return ranks.rank() * math.ceil(len(weight) / ranks.size())
