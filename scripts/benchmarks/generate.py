"""Measures the peak memory of `python -m trainer.generate` on some rows, and on ten times as many.

Each run is one process, with the inline executor and the rewards inside it. Every row has a picture of its own.
Anonymous memory leaves out mapped files, such as the data and the libraries, which the system can drop at any time.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from recipe.writing import write_problems

ROWS, BATCH, SIDE = (300, 3000), 100, 160
MIB = 2**20
PHASES = ("Checking", "Generating", "Writing")


def write_rows(file: Path, count: int) -> None:
    random = np.random.default_rng(0)
    images = (random.integers(0, 256, (SIDE, SIDE, 3), dtype=np.uint8) for _ in range(count))
    write_problems(file, "noise", "Red or blue?", ((Image.fromarray(pixels), "red") for pixels in images))


def measure(rows: Path, output: Path) -> tuple[list[float], float]:
    """Runs the command. Returns its peak anonymous memory in MiB in each of `PHASES`, and its peak with files."""
    settings = ["recipe=smoke", "device=cpu", "trainer.executor=inline", "reward.timeout_s=null"]
    settings += [f"data.train_files={rows}", f"data.output_path={output}", f"data.train_batch_size={BATCH}"]
    settings += ["data.max_pixels=4096", "data.max_response_length=4", "actor_rollout_ref.rollout.n=2"]
    variables = os.environ | {"LOOKONCE_CACHE": str(rows.parent / "cache")}
    command = [sys.executable, "-m", "trainer.generate", *settings]
    process, peaks, resident = psutil.Popen(command, env=variables, stdout=subprocess.DEVNULL), [0.0] * len(PHASES), 0.0
    folder = Path(f"{output}.generation")
    while process.poll() is None:
        memory, phase = process.memory_info(), folder.exists() + (folder / "metrics.json").exists()
        peaks[phase], resident = max(peaks[phase], (memory.rss - memory.shared) / MIB), max(resident, memory.rss / MIB)
        time.sleep(0.02)
    if process.returncode:
        sys.exit(process.returncode)
    return peaks, resident


def main() -> None:
    print(*(f"{name:>11}" for name in ("Rows", "Input MiB", *PHASES, "With files")))
    for count in ROWS:
        with tempfile.TemporaryDirectory() as scratch:
            write_rows(rows := Path(scratch, "rows.parquet"), count)
            peaks, resident = measure(rows, Path(scratch, "output.parquet"))
            print(*(f"{value:11.0f}" for value in (count, rows.stat().st_size / MIB, *peaks, resident)), flush=True)


if __name__ == "__main__":
    main()
