"""A stage's tensors under Hugging Face's names: filling, gathering, saving and loading them."""

import math
from collections import Counter, defaultdict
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
from workers.training.megatron.mapping import Box, Cut
from workers.training.megatron.offload import Offloader
from workers.training.megatron.optimizer import Shard
from workers.training.megatron.stage import Stage


class Weights:
    def __init__(self, stage: Stage, device: Device) -> None:
        self.stage = stage
        self.device = device
        self.offloader = Offloader(device)
        self.names: dict[Tensor, str] = {weight: name for name, weight in stage.named_parameters()}
        # Of the ranks that hold the same values, one speaks for all.
        self._spoken_for: dict[str, set[Tensor]] = defaultdict(set)
        self.boxes_spoken_for: list[Box] = []
        for weight, name in self.names.items():
            for box in stage.placements[name].boxes if self._speaks_for(name) else ():
                self._spoken_for[box.name].add(weight)
                self.boxes_spoken_for.append(box)

    def check_coverage(self, rank: RankContext) -> None:
        """A checkpoint's config may ask for a tensor that Megatron's layers lack."""
        own: Counter[str] = Counter()
        for box in self.boxes_spoken_for:
            own[box.name] += math.prod(box.sizes)
        held = sum(rank.all_gather(own), Counter[str]())
        for name, shape in self.stage.shapes.items():
            if held[name] != math.prod(shape):
                raise ConfigError(f"Megatron's layers have no place for all of {name}. Use strategy=fsdp2.")

    def allocate(self) -> None:
        for weight in self.names:
            if (weight.device.type, weight.dtype) != (self.device.kind, self.device.compute_dtype):
                empty = torch.empty_like(weight, device=self.device.kind, dtype=self.device.compute_dtype)
                torch.utils.swap_tensors(weight, nn.Parameter(empty))
        self.stage.to(self.device.kind)  # The buffers.

    @torch.no_grad()
    def fill(self, builder: ModelBuilder, shards: Sequence[Shard]) -> None:
        """Each rank reads only its own blocks. Masters get the file's values, not those rounded for computing."""
        masters = [piece for shard in shards for piece in self._of_shard(shard, shard.master)]
        for piece in (*self._of_weights(self.names), *masters):
            rows, *rest = piece.slices
            piece.values.copy_(builder.read(piece.name, torch.Size(self.stage.shapes[piece.name]), rows)[:, *rest])
            progress.tick()

    @torch.no_grad()
    def gather(self, names: Sequence[str]) -> dict[str, Tensor]:
        """One sum over all ranks, to which each element's speaker adds it and the others zero."""
        sizes = [math.prod(self.stage.shapes[name]) for name in names]
        block = torch.zeros(sum(sizes), dtype=self.device.compute_dtype, device=self.device.kind)
        wholes = {name: own.view(self.stage.shapes[name]) for name, own in zip(names, block.split(sizes), strict=True)}
        for piece in self._of_weights({weight for name in names for weight in self._spoken_for[name]}):
            if piece.name in wholes:
                wholes[piece.name][piece.slices] = piece.values
        dist.all_reduce(block)
        return wholes

    def save(self, folder: Path, shards: Sequence[Shard], scale: LossScale | None) -> None:
        """Without `scale`, only the weights. What trains is saved as its masters."""
        frozen = [weight for weight in self.names if not weight.requires_grad]
        saved = [*self._stored(frozen, shards, scale)]
        shapes = {WEIGHTS + name: shape for name, shape in self.stage.shapes.items()}
        for name, shape in self.stage.shapes.items():
            shapes |= {f"{OPTIMIZER}{name}.{kind}": shape for kind in MOMENTS} | {f"{OPTIMIZER}{name}.step": ()}
        dcp_chunks.save(saved, shapes | {LOSS_SCALE: (2,)}, folder, dist.get_world_size())

    def load(self, folder: Path, shards: Sequence[Shard], scale: LossScale) -> None:
        dcp_chunks.load(self._stored(self.names, shards, scale), folder, dist.get_world_size())

    def _stored(self, weights: Iterable[Tensor], shards: Sequence[Shard], scale: LossScale | None) -> Iterator[Chunk]:
        yield from (piece._replace(name=WEIGHTS + piece.name) for piece in self._of_weights(weights))
        for shard in shards:
            masters = list(self._of_shard(shard, shard.master))
            yield from (piece._replace(name=WEIGHTS + piece.name) for piece in masters)
            if scale:
                for kind in MOMENTS:
                    moments = self._of_shard(shard, shard.state[kind])
                    yield from (piece._replace(name=f"{OPTIMIZER}{piece.name}.{kind}") for piece in moments)
                for name in {piece.name for piece in masters}:
                    yield Chunk(f"{OPTIMIZER}{name}.step", (), shard.state["step"])
        if scale:
            yield Chunk(LOSS_SCALE, (0,), scale.state)

    def _of_weights(self, weights: Iterable[Tensor]) -> Iterator[Chunk]:
        for weight in weights:
            yield from self.stage.placements[self.names[weight]].pieces(self.offloader.read(weight))

    def _of_shard(self, shard: Shard, values: Tensor) -> Iterator[Chunk]:
        return self.stage.placements[self.names[shard.weight]].pieces(values, shard.start)

    def _speaks_for(self, name: str) -> bool:
        placement = self.stage.placements[name]
        if placement.is_expert:
            return parallel_state.get_expert_data_parallel_rank() == 0
        is_copy = (placement.cut is Cut.WHOLE and self.stage.tensor_ranks.rank() > 0) or (
            name == "head.weight" and self.stage.share_embeddings_and_output_weights
        )
        return not is_copy and parallel_state.get_data_parallel_rank(with_context_parallel=True) == 0
