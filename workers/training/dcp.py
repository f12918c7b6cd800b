"""Saves and loads a role's tensors through `torch.distributed.checkpoint` (DCP), which reshards as it reads."""

import contextlib
import io
import pickle
import warnings
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.utils.serialization import config as serialization

from workers.checksums import ChecksumWriter
from workers.cluster.worker_process import CollectiveIOError
from workers.liveness import progress

WEIGHTS, OPTIMIZER = "model.", "optimizer."
LOSS_SCALE = f"{OPTIMIZER}loss_scale"
TENSORS_SUFFIX = ".distcp"


class SavePlanner(dcp.DefaultSavePlanner):
    """DCP's default save planner, which also reports each tensor as progress to the watchdog."""

    def resolve_data(self, write_item: Any) -> Any:
        progress.tick()
        return super().resolve_data(write_item)


class LoadPlanner(dcp.DefaultLoadPlanner):
    """DCP's default load planner, which also reports each tensor as progress to the watchdog."""

    def commit_tensor(self, read_item: Any, tensor: Tensor) -> None:
        progress.tick()


class _ChecksumFileSystem(FileSystem):
    """DCP's local file system, which also keeps the checksum of each file that it writes."""

    def __init__(self) -> None:
        self.checksums: dict[Path, str] = {}

    @contextlib.contextmanager
    def create_stream(self, path: Any, mode: str) -> Generator[io.IOBase, None, None]:
        assert mode == "wb"
        with ChecksumWriter(Path(path)) as stream:
            yield stream
        self.checksums[Path(path)] = stream.digest.hexdigest()

    def rename(self, path: Any, new_path: Any) -> None:
        super().rename(path, new_path)
        self.checksums[Path(new_path)] = self.checksums.pop(Path(path))


class Writer(dcp.FileSystemWriter):
    """DCP's file writer, except that it computes checksums, and that a full disk raises the original OSError."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.fs = files = _ChecksumFileSystem()
        self.checksums = files.checksums

    def write_data(self, plan: Any, planner: Any) -> Any:
        try:
            # `torch.save` would compute a slower checksum of its own, which `torch.load` never checks.
            with serialization.patch("save.compute_crc32", False):  # type: ignore[attr-defined]
                return super().write_data(plan, planner)
        except RuntimeError as error:  # On a full disk, `torch.save` goes on to complain of its position in the file.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def save(state: dict[str, Tensor], folder: Path, ranks: int, planner: SavePlanner | None = None) -> dict[Path, str]:
    """Writes `state` to `folder`, and returns the checksums of this rank's files. All `ranks` must call it together."""
    writer = Writer(folder)
    with as_os_errors():
        dcp.save(state, storage_writer=writer, planner=planner or SavePlanner(), no_dist=ranks == 1)
    return writer.checksums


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
