"""Times a save with and without checksums, and the check that a resumed run makes."""

import io
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from shutil import rmtree
from unittest import mock

import torch
import torch.distributed.checkpoint as stock_dcp

from trainer.checkpoints.integrity import check_files, read_checksums, write_checksums
from workers.checksums import ChecksumWriter
from workers.training import dcp

ROUNDS = 9
# The weights and both moments of three decoder layers of width 1,024: 540 MiB.
SHAPES = [*[(1024, 1024)] * 3, *[(4096, 1024)] * 3, *[(1024,)] * 4] * 9


def main() -> None:
    state = {f"{dcp.WEIGHTS}{number}": torch.randn(shape) for number, shape in enumerate(SHAPES)}

    def with_pytorch_writer(folder: Path) -> None:
        with dcp.as_os_errors():
            stock_dcp.save(state, storage_writer=stock_dcp.FileSystemWriter(folder), no_dist=True)

    def with_checksums(folder: Path) -> None:
        write_checksums(folder, dcp.save(state, folder, ranks=1))

    def without_any_checksum(folder: Path) -> None:
        with mock.patch.object(ChecksumWriter, "write", io.BufferedWriter.write):
            dcp.save(state, folder, ranks=1)

    times: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def measure(name: str, action: Callable[[Path], None], folder: Path) -> None:
        wall, cpu = time.perf_counter(), time.process_time()
        action(folder)
        times[name].append((time.perf_counter() - wall, time.process_time() - cpu))

    sides = {"PyTorch's writer": with_pytorch_writer, "LookOnce": with_checksums, "no checksum": without_any_checksum}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "checkpoint")
        for _ in range(ROUNDS):
            for name, save in sides.items():
                measure(f"save, {name}", save, folder)
                if save is with_checksums:
                    measure("check, from the page cache", lambda saved: check_files(read_checksums(saved)), folder)
                rmtree(folder)
    mebibytes = sum(tensor.nbytes for tensor in state.values()) / 2**20
    print(f"{mebibytes:.0f} MiB in {tempfile.gettempdir()}, flushed to disk; medians of {ROUNDS} alternating rounds")
    medians = {name: [statistics.median(column) for column in zip(*rows, strict=True)] for name, rows in times.items()}
    for name, (wall, cpu) in medians.items():
        print(f"{name:28} {wall:6.3f} s, CPU {cpu:6.3f} s")
    for baseline in ("PyTorch's writer", "no checksum"):
        pairs = zip(medians["save, LookOnce"], medians[f"save, {baseline}"], strict=True)
        wall, cpu = (ours / theirs - 1 for ours, theirs in pairs)
        print(f"LookOnce against {baseline}: {wall:+.1%}, CPU {cpu:+.1%}")


if __name__ == "__main__":
    main()
