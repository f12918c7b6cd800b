"""Saves and loads tensors of which a rank holds any number of blocks, in the files that `shard_files` reads."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from workers.training.dcp import LoadPlanner, SavePlanner, Writer, plain_errors


class Chunk(NamedTuple):
    name: str  # Of the whole tensor.
    offsets: tuple[int, ...]
    values: Tensor

    @property
    def place(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.values.shape, strict=True))

    @property
    def chunk(self) -> ChunkStorageMetadata:
        return ChunkStorageMetadata(torch.Size(self.offsets), self.values.shape)


def save(pieces: Iterable[Chunk], shapes: Mapping[str, tuple[int, ...]], folder: Path, ranks: int) -> None:
    """Together the ranks must cover each tensor. A piece that several hold is written by one."""
    with plain_errors():
        dcp.save({}, storage_writer=Writer(folder), planner=_Saving(pieces, shapes), no_dist=ranks == 1)


def load(pieces: Iterable[Chunk], folder: Path, ranks: int) -> None:
    """Fills them in place, however the tensors were cut when they were saved."""
    with plain_errors():
        dcp.load({}, storage_reader=dcp.FileSystemReader(folder), planner=_Loading(pieces), no_dist=ranks == 1)


class _Saving(SavePlanner):
    def __init__(self, pieces: Iterable[Chunk], shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__(flatten_state_dict=False)
        self.pieces = {MetadataIndex(piece.name, piece.offsets): piece for piece in pieces}
        self.shapes = shapes

    def create_local_plan(self) -> SavePlan:
        items = []
        for index, piece in self.pieces.items():
            data = TensorWriteData(
                piece.chunk, TensorProperties(piece.values.dtype), torch.Size(self.shapes[piece.name])
            )
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        self.plan = SavePlan(items)
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Any:
        return self.pieces[index].values


class _Loading(LoadPlanner):
    def __init__(self, pieces: Iterable[Chunk]) -> None:
        super().__init__(flatten_state_dict=False)
        self.pieces: dict[str, list[Chunk]] = defaultdict(list)
        for piece in pieces:
            self.pieces[piece.name].append(piece)

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata
        items = []
        for name, pieces in self.pieces.items():
            stored: Any = self.metadata.state_dict_metadata[name]
            items += create_read_items_for_chunk_list(name, stored, [piece.chunk for piece in pieces])
        return LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        assert index.index is not None
        return self.pieces[index.fqn][index.index].values
