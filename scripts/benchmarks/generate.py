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

ROWS, BATCH, SIDE = (400, 4000), 100, 160
MIB = 2**20


def write_rows(file: Path, count: int) -> None:
    random = np.random.default_rng(0)
    images = (random.integers(0, 256, (SIDE, SIDE, 3), dtype=np.uint8) for _ in range(count))
    write_problems(file, "noise", "Red or blue?", ((Image.fromarray(pixels), "red") for pixels in images))


def measure(rows: Path, output: Path) -> tuple[float, float]:
    """Runs the command, and returns its peak anonymous memory in MiB, and its CPU time in seconds."""
    settings = ["recipe=smoke", "device=cpu", "trainer.executor=inline", "reward.timeout_s=null"]
    settings += [f"data.train_files={rows}", f"data.output_path={output}", f"data.train_batch_size={BATCH}"]
    settings += ["data.max_pixels=4096", "data.max_response_length=4", "actor_rollout_ref.rollout.n=2"]
    variables = os.environ | {"LOOKONCE_CACHE": str(rows.parent / "cache")}
    command = [sys.executable, "-m", "trainer.generate", *settings]
    process, peak, seconds = psutil.Popen(command, env=variables, stdout=subprocess.DEVNULL), 0, 0.0
    while process.poll() is None:
        memory = process.memory_info()
        peak, seconds = max(peak, memory.rss - memory.shared), sum(process.cpu_times()[:2])
        time.sleep(0.02)
    if process.returncode:
        sys.exit(process.returncode)
    return peak / MIB, seconds


def main() -> None:
    print(f"{'Rows':>6} {'Input MiB':>10} {'Output MiB':>11} {'Peak MiB':>9} {'CPU s':>6}")
    for count in ROWS:
        with tempfile.TemporaryDirectory() as scratch:
            rows, output = Path(scratch, "rows.parquet"), Path(scratch, "output.parquet")
            write_rows(rows, count)
            peak, seconds = measure(rows, output)
            sizes = (file.stat().st_size / MIB for file in (rows, output))
            print(f"{count:6} {next(sizes):10.0f} {next(sizes):11.0f} {peak:9.0f} {seconds:6.0f}", flush=True)


if __name__ == "__main__":
    main()
