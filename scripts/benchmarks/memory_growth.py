"""Measures whether the memory of a long run under Ray grows. Every step has new images.

A process's figure is its anonymous resident memory, which leaves out mapped libraries and the object store.
"""

import json
import sys
import tempfile
import threading
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from PIL import Image

from recipe.writing import write_problems
from trainer.main_ppo import main as train
from workers.cluster.loopback import prepare_environment

STEPS, BATCH, SIDE = 500, 4, 128
WINDOWS = ((50, 100), (250, 300), (450, 499))  # Ranges of steps. Allocators and caches fill before the first.
MIB = 2**20
BLOCKS = "driver, 1000 objects"  # Unlike resident memory, Python's count owes nothing to fragmentation.


def measure(run: Path) -> dict[str, float]:
    """Returns the current MiB of each kind of process and of the object store, and the driver's count of objects."""
    import ray

    def private(pids: set[int]) -> int:
        return sum(info.rss - info.shared for info in (psutil.Process(pid).memory_info() for pid in pids))

    listed = json.loads((run / "manifest.json").read_text())["workers"]
    ranks, reward_workers = (
        {worker["pid"] for worker in listed if worker["role"] == role} for role in ("actor", "reward")
    )
    reward_workers |= {child.pid for pid in reward_workers for child in psutil.Process(pid).children()}
    driver = psutil.Process()
    rest = {child.pid for child in driver.children(recursive=True)} - ranks - reward_workers
    groups = {
        "driver": {driver.pid},
        "model workers": ranks,
        "reward workers": reward_workers,
        "Ray and the watcher": rest,
    }
    stored = ray.cluster_resources()["object_store_memory"] - ray.available_resources()["object_store_memory"]
    sizes = {name: private(pids) for name, pids in groups.items()} | {"object store": stored}
    return {name: size / MIB for name, size in sizes.items()} | {BLOCKS: sys.getallocatedblocks() / 1000}


def sample(run: Path, samples: dict[int, dict[str, float]], done: threading.Event) -> None:
    """Measures once for each step within `WINDOWS`, into `samples`, until `done` is set."""
    while not done.wait(0.5):
        metrics = run / "metrics.jsonl"
        step = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
        if step not in samples and any(first <= step < last for first, last in WINDOWS):
            samples[step] = measure(run)


def main(arguments: list[str]) -> None:
    prepare_environment(None)
    samples: dict[int, dict[str, float]] = {}
    random, done = np.random.default_rng(0), threading.Event()
    with tempfile.TemporaryDirectory() as scratch:
        rows, run = Path(scratch, "rows.parquet"), Path(scratch, "run")
        images = (random.integers(0, 256, (SIDE, SIDE, 3), dtype=np.uint8) for _ in range(STEPS * BATCH))
        write_problems(rows, "noise", "Red or blue?", ((Image.fromarray(pixels), "red") for pixels in images))
        threading.Thread(target=sample, args=(run, samples, done), daemon=True).start()
        settings = ["recipe=smoke", "device=cpu", f"data.train_files={rows}", f"data.train_batch_size={BATCH}"]
        settings += [f"trainer.total_training_steps={STEPS}", f"trainer.default_local_dir={run}", "trainer.logger=[]"]
        settings += ["trainer.val_before_train=false", "trainer.test_freq=25", "trainer.save_freq=25"]
        settings += ["trainer.max_actor_ckpt_to_keep=1", "actor_rollout_ref.model.freeze=[vision]"]
        status = train([*settings, "actor_rollout_ref.model.feature_cache_gb=0.002", *arguments])
        done.set()
    if status:
        sys.exit(status)
    print(f"{'Median MiB over steps':22}", *(f"{first:6}-{last:3}" for first, last in WINDOWS))
    for name in samples[min(samples)]:
        windows = ([sizes[name] for step, sizes in samples.items() if first <= step < last] for first, last in WINDOWS)
        print(f"{name:22}", *(f"{median(window):10.1f}" for window in windows))
