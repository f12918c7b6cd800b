"""Times the update with and without a shared prompt, on the image-heavy workload, for Qwen3.5 and Qwen3-VL."""

import json
import statistics
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from scripts.benchmarks.workloads import MODEL, WORKLOADS, lookonce_command, write_data
from workers.models.tiny import write_random_checkpoint

STEPS, ROUNDS = 4, 2
# Eight layers give Qwen3.5 its published three delta nets in four.
SHAPE = replace(MODEL, layers=8)


def update_seconds(model: Path, data: Path, shares: bool) -> list[float]:
    """Runs a job, and returns the time of each update but the first."""
    with tempfile.TemporaryDirectory() as out:
        command = lookonce_command(model, data, Path(out), WORKLOADS["image-heavy"], STEPS)
        command += ["trainer.executor=inline", f"actor_rollout_ref.model.share_prefix={shares}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        records = map(json.loads, Path(out, "metrics.jsonl").read_text(encoding="utf-8").splitlines())
        return [record["timing_s/update_actor"] for record in records][1:]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        write_data(data := Path(scratch, "rows.parquet"), WORKLOADS["image-heavy"], STEPS)
        for name in ("tiny_qwen35", "tiny_qwen3vl"):
            write_random_checkpoint(model := Path(scratch, name), name, SHAPE)
            times: dict[bool, list[float]] = {True: [], False: []}
            for shares in (True, False) * ROUNDS:
                times[shares] += update_seconds(model, data, shares)
            shared, unshared = (statistics.median(times[shares]) for shares in (True, False))
            print(f"{name}: {shared:.2f} s shared, {unshared:.2f} s unshared, {unshared / shared:.1f} times as fast")


if __name__ == "__main__":
    main()
