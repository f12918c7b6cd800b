"""A role's tensors in a checkpoint, through `torch.distributed.checkpoint`, which reshards as it reads."""

import contextlib
import pickle
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

WEIGHTS, OPTIMIZER = "model.", "optimizer."
LOSS_SCALE = f"{OPTIMIZER}loss_scale"


def save(state: dict[str, Tensor], folder: Path, ranks: int) -> None:
    with plain_errors():
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder), no_dist=ranks == 1)


def load(state: dict[str, Tensor], folder: Path, ranks: int = 1) -> None:
    """Fills the tensors in place, and reads nothing else."""
    with plain_errors():
        dcp.load(state, storage_reader=dcp.FileSystemReader(folder), no_dist=ranks == 1)


def weight_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    """Raises OSError if any file is missing or cut short."""
    with plain_errors():
        metadata = dcp.FileSystemReader(folder).read_metadata()
    ends: dict[str, int] = {}
    for place in metadata.storage_data.values():
        ends[place.relative_path] = max(ends.get(place.relative_path, 0), place.offset + place.length)
    for file, end in ends.items():
        if (folder / file).stat().st_size < end:
            raise OSError(f"{folder / file} is cut short")
    return {
        name.removeprefix(WEIGHTS): tuple(tensor.size)
        for name, tensor in metadata.state_dict_metadata.items()
        if name.startswith(WEIGHTS) and isinstance(tensor, dcp.TensorStorageMetadata)
    }


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """PyTorch's own error is no `Exception`, and would pass every handler."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except (CheckpointException, EOFError, pickle.UnpicklingError) as error:
            raise OSError(str(error)) from None
