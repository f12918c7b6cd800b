"""Saves and loads tensors of which a rank holds any number of chunks. The files have the same format as `dcp`'s."""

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

from workers.training.dcp import LoadPlanner, SavePlanner, as_os_errors
from workers.training.dcp import save as save_state


class Chunk(NamedTuple):
    """A rectangular block of a larger tensor."""

    name: str  # The name of the whole tensor.
    offsets: tuple[int, ...]  # Where the block starts on each axis of the whole tensor.
    values: Tensor

    @property
    def slices(self) -> tuple[slice, ...]:
        """The slices that select this block from the whole tensor."""
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.values.shape, strict=True))

    @property
    def metadata(self) -> ChunkStorageMetadata:
        return ChunkStorageMetadata(torch.Size(self.offsets), self.values.shape)


def save(chunks: Iterable[Chunk], shapes: Mapping[str, tuple[int, ...]], folder: Path, ranks: int) -> dict[Path, str]:
    """Writes this rank's chunks of the tensors whose full shapes are `shapes`, and returns its files' checksums.

    Together the ranks must cover each tensor. A chunk that several ranks hold is written by only one.
    """
    return save_state({}, folder, ranks, _ChunkSavePlanner(chunks, shapes))


def load(chunks: Iterable[Chunk], folder: Path, ranks: int) -> None:
    """Fills the chunks in place, however the tensors were split when they were saved."""
    with as_os_errors():
        dcp.load({}, storage_reader=dcp.FileSystemReader(folder), planner=_ChunkLoadPlanner(chunks), no_dist=ranks == 1)


class _ChunkSavePlanner(SavePlanner):
    def __init__(self, chunks: Iterable[Chunk], shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__(flatten_state_dict=False)
        self.chunks = {MetadataIndex(chunk.name, chunk.offsets): chunk for chunk in chunks}
        self.shapes = shapes

    def create_local_plan(self) -> SavePlan:
        items = []
        for index, chunk in self.chunks.items():
            data = TensorWriteData(
                chunk.metadata, TensorProperties(chunk.values.dtype), torch.Size(self.shapes[chunk.name])
            )
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        self.plan = SavePlan(items)
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Any:
        return self.chunks[index].values


class _ChunkLoadPlanner(LoadPlanner):
    def __init__(self, chunks: Iterable[Chunk]) -> None:
        super().__init__(flatten_state_dict=False)
        self.chunks: dict[str, list[Chunk]] = defaultdict(list)
        for chunk in chunks:
            self.chunks[chunk.name].append(chunk)

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata
        items = []
        for name, chunks in self.chunks.items():
            stored: Any = self.metadata.state_dict_metadata[name]
            items += create_read_items_for_chunk_list(name, stored, [chunk.metadata for chunk in chunks])
        return LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        assert index.index is not None
        return self.chunks[index.fqn][index.index].values
