"""Loads, gathers and saves a pipeline stage's tensors, under their Hugging Face names."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor, nn

from conf.errors import ConfigError
from workers.device import Device
from workers.liveness import progress
from workers.models.loading.builder import ModelBuilder
from workers.rank import RankContext
from workers.training import dcp_chunks
from workers.training.backend import MOMENTS
from workers.training.dcp import LOSS_SCALE, OPTIMIZER, WEIGHTS
from workers.training.dcp_chunks import Chunk
from workers.training.loss_scale import LossScale
from workers.training.megatron.block import Block, merged
from workers.training.megatron.mapping import Split
from workers.training.megatron.offload import Offloader
from workers.training.megatron.optimizer import Shard
from workers.training.megatron.stage import Stage


class Weights:
    """A stage's weights, seen as blocks of the Hugging Face model's tensors."""

    def __init__(self, stage: Stage, device: Device, uses_lora: bool = False) -> None:
        self.stage = stage
        self.device = device
        self.uses_lora = uses_lora  # Then checkpoints leave the frozen weights out, as those of FSDP2 do.
        self.offloader = Offloader(device)
        self.names: dict[Tensor, str] = {weight: name for name, weight in stage.named_parameters()}
        # Among the ranks that hold the same values, one is the owner, which supplies them when weights are gathered.
        self._owned_weights: dict[str, set[Tensor]] = defaultdict(set)
        self.owned_blocks: list[Block] = []
        for weight, name in self.names.items():
            for block in stage.placements[name].blocks if self._is_owner(name) else ():
                self._owned_weights[block.name].add(weight)
                self.owned_blocks.append(block)
        self._blocks_by_rank: list[dict[str, list[Block]]] = []  # By tensor name, in the order of their offsets.

    def locate_blocks(self, rank: RankContext) -> None:
        """Learns which blocks each rank owns, and raises ConfigError unless they cover the Hugging Face model.

        A model's config may ask for a tensor that Megatron's layers lack.
        """
        by_name = itertools.groupby(sorted(self.owned_blocks, key=_position), lambda block: block.name)
        self._blocks_by_rank = rank.all_gather({name: merged(blocks) for name, blocks in by_name})
        for name, shape in self.stage.shapes.items():
            if sum(block.numel for owned in self._blocks_by_rank for block in owned.get(name, ())) != math.prod(shape):
                raise ConfigError(f"Megatron's layers have no place for all of {name}. Use strategy=fsdp2.")

    def allocate(self) -> None:
        """Puts the weights on the device in the compute dtype, with undefined values."""
        for weight in self.names:
            if (weight.device.type, weight.dtype) != (self.device.kind, self.device.compute_dtype):
                empty = torch.empty_like(weight, device=self.device.kind, dtype=self.device.compute_dtype)
                torch.utils.swap_tensors(weight, nn.Parameter(empty))
        self.stage.to(self.device.kind)  # This moves the buffers.

    @torch.no_grad()
    def fill(self, builder: ModelBuilder, shards: Sequence[Shard]) -> None:
        """Loads the initial values. Each rank reads only its own blocks.

        Master weights get the file's values, and not those rounded to the compute dtype.
        """
        masters = [chunk for shard in shards for chunk in self._shard_chunks(shard, shard.master)]
        for chunk in (*self._weight_chunks(self.names), *masters):
            first_axis, *rest = chunk.slices
            chunk.values.copy_(
                builder.read(chunk.name, torch.Size(self.stage.shapes[chunk.name]), first_axis)[:, *rest]
            )
            progress.tick()

    @torch.no_grad()
    def gather(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Returns whole tensors on every rank. Each rank that owns blocks of them sends those in one broadcast."""
        shapes, tensors = self.stage.shapes, dict[str, Tensor]()
        for owner, owned in enumerate(self._blocks_by_rank):
            if not (blocks := [block for name in sorted(names) for block in owned.get(name, ())]):
                continue
            sizes = [block.numel for block in blocks]
            message = torch.empty(sum(sizes), dtype=self.device.compute_dtype, device=self.device.kind)
            if owner == dist.get_rank():
                self._pack(names, message)
            dist.broadcast(message, owner)
            for block, values in zip(blocks, message.split(sizes), strict=True):
                if block.sizes == shapes[block.name]:
                    tensors[block.name] = values.view(block.sizes)
                    continue
                if block.name not in tensors:
                    tensors[block.name] = message.new_empty(shapes[block.name])
                tensors[block.name][block.slices] = values.view(block.sizes)
        return {name: tensors[name] for name in names}

    @torch.no_grad()
    def move_towards(self, targets: dict[str, Tensor], share: float) -> None:
        """Interpolates this rank's blocks of the named tensors, whether or not it owns them."""
        placements = self.stage.placements
        weights = [weight for weight, name in self.names.items() if targets.keys() & placements[name].hf_names]
        for chunk in self._weight_chunks(weights):
            if chunk.name in targets:
                chunk.values.lerp_(targets[chunk.name][chunk.slices].to(chunk.values), share)

    def _pack(self, names: Sequence[str], message: Tensor) -> None:
        """Fills the flat `message` with this rank's blocks of the named tensors, ordered by name and offsets."""
        weights, wanted = {weight for name in names for weight in self._owned_weights[name]}, set(names)
        chunks = sorted((chunk for chunk in self._weight_chunks(weights) if chunk.name in wanted), key=_position)
        for chunk, target in zip(chunks, message.split([chunk.values.numel() for chunk in chunks]), strict=True):
            target.copy_(chunk.values.view(-1), non_blocking=True)

    def save(self, folder: Path, shards: Sequence[Shard], scale: LossScale | None) -> dict[Path, str]:
        """Saves the weights, the trained ones as their fp32 masters, and returns the checksums of this rank's files.

        If `scale` is not None, it also saves the optimizer's state and the loss scale.
        """
        frozen = [weight for weight in self.names if not (weight.requires_grad or self.uses_lora)]
        saved = [*self._checkpoint_chunks(frozen, shards, scale)]
        shapes = {WEIGHTS + name: shape for name, shape in self.stage.shapes.items()}
        for name, shape in self.stage.shapes.items():
            shapes |= {f"{OPTIMIZER}{name}.{moment}": shape for moment in MOMENTS} | {f"{OPTIMIZER}{name}.step": ()}
        return dcp_chunks.save(saved, shapes | {LOSS_SCALE: (2,)}, folder, dist.get_world_size())

    def load(self, folder: Path, shards: Sequence[Shard], scale: LossScale | None) -> None:
        saved = [weight for weight in self.names if weight.requires_grad or not self.uses_lora]
        dcp_chunks.load(self._checkpoint_chunks(saved, shards, scale), folder, dist.get_world_size())

    def _checkpoint_chunks(
        self, weights: Iterable[Tensor], shards: Sequence[Shard], scale: LossScale | None
    ) -> Iterator[Chunk]:
        """Yields this rank's chunks under their checkpoint keys.

        Without `scale`, it leaves out the optimizer's state.
        """
        yield from (chunk._replace(name=WEIGHTS + chunk.name) for chunk in self._weight_chunks(weights))
        for shard in shards:
            masters = list(self._shard_chunks(shard, shard.master))
            yield from (chunk._replace(name=WEIGHTS + chunk.name) for chunk in masters)
            if scale:
                for moment in MOMENTS:
                    moments = self._shard_chunks(shard, shard.state[moment])
                    yield from (chunk._replace(name=f"{OPTIMIZER}{chunk.name}.{moment}") for chunk in moments)
                for name in {chunk.name for chunk in masters}:
                    yield Chunk(f"{OPTIMIZER}{name}.step", (), shard.state["step"])
        if scale:
            yield Chunk(LOSS_SCALE, (0,), scale.state)

    def _weight_chunks(self, weights: Iterable[Tensor]) -> Iterator[Chunk]:
        for weight in weights:
            yield from self.stage.placements[self.names[weight]].chunks(self.offloader.read(weight))

    def _shard_chunks(self, shard: Shard, values: Tensor) -> Iterator[Chunk]:
        return self.stage.placements[self.names[shard.weight]].chunks(values, shard.start)

    def _is_owner(self, name: str) -> bool:
        """Returns whether this rank is the one owner among the ranks that hold the same values of a tensor."""
        placement = self.stage.placements[name]
        if placement.is_expert:
            return parallel_state.get_expert_data_parallel_rank() == 0
        is_copy = (placement.split is Split.WHOLE and self.stage.tensor_ranks.rank() > 0) or (
            name == "head.weight" and self.stage.share_embeddings_and_output_weights
        )
        return not is_copy and parallel_state.get_data_parallel_rank(with_context_parallel=True) == 0


def _position(part: Block | Chunk) -> tuple[str, tuple[int, ...]]:
    return part.name, part.offsets
