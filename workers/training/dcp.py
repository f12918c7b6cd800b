"""Saves and loads a role's tensors through `torch.distributed.checkpoint` (DCP), which reshards as it reads."""

import contextlib
import pickle
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

from workers.cluster.worker_process import CollectiveIOError
from workers.liveness import progress

WEIGHTS, OPTIMIZER = "model.", "optimizer."
LOSS_SCALE = f"{OPTIMIZER}loss_scale"


class SavePlanner(dcp.DefaultSavePlanner):
    """DCP's default save planner, which also reports each tensor as progress to the watchdog."""

    def resolve_data(self, write_item: Any) -> Any:
        progress.tick()
        return super().resolve_data(write_item)


class LoadPlanner(dcp.DefaultLoadPlanner):
    """DCP's default load planner, which also reports each tensor as progress to the watchdog."""

    def commit_tensor(self, read_item: Any, tensor: Tensor) -> None:
        progress.tick()


class Writer(dcp.FileSystemWriter):
    """DCP's file writer, except that a full disk raises the original OSError."""

    def write_data(self, plan: Any, planner: Any) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:  # On a full disk, `torch.save` goes on to complain of its position in the file.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def save(state: dict[str, Tensor], folder: Path, ranks: int) -> None:
    """Writes `state` to `folder`. All of the role's `ranks` must call it together."""
    with as_os_errors():
        dcp.save(state, storage_writer=Writer(folder), planner=SavePlanner(), no_dist=ranks == 1)


def load(state: dict[str, Tensor], folder: Path, ranks: int = 1) -> None:
    """Fills the tensors of `state` in place from `folder`, and reads no other tensor."""
    with as_os_errors():
        dcp.load(state, storage_reader=dcp.FileSystemReader(folder), planner=LoadPlanner(), no_dist=ranks == 1)


def weight_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each saved weight. Raises OSError if any file is missing or truncated."""
    with as_os_errors():
        metadata = dcp.FileSystemReader(folder).read_metadata()
    ends: dict[str, int] = {}
    for storage in metadata.storage_data.values():
        ends[storage.relative_path] = max(ends.get(storage.relative_path, 0), storage.offset + storage.length)
    for file, end in ends.items():
        if (folder / file).stat().st_size < end:
            raise OSError(f"{folder / file} is cut short")
    return {
        name.removeprefix(WEIGHTS): tuple(tensor.size)
        for name, tensor in metadata.state_dict_metadata.items()
        if name.startswith(WEIGHTS) and isinstance(tensor, dcp.TensorStorageMetadata)
    }


@contextlib.contextmanager
def as_os_errors() -> Iterator[None]:
    """Converts DCP's errors to OSError. Its `CheckpointException` is not an `Exception`, so handlers would miss it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except CheckpointException as error:
            shared = CollectiveIOError(str(error))
            shared.rank = min(error.failures)
            raise shared from None
        except (EOFError, pickle.UnpicklingError) as error:
            raise OSError(str(error)) from None
