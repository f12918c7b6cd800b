"""Times the update with and without a shared prompt, on the image-heavy workload, for Qwen3.5 and Qwen3-VL."""

import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

from scripts.benchmarks.workloads import MODEL, WORKLOADS, Workload, lookonce_command, metrics_of, write_data
from workers.models.tiny import write_random_checkpoint

STEPS, ROUNDS = 4, 2
# Eight layers give Qwen3.5 its published three delta nets in four.
SHAPE = replace(MODEL, layers=8)


def steps_of(model: Path, data: Path, workload: Workload, shares: bool) -> list[dict[str, float]]:
    """Runs a job, and returns the metrics of each step but the first."""
    with tempfile.TemporaryDirectory() as out:
        command = lookonce_command(model, data, Path(out), workload, STEPS)
        command += ["trainer.executor=inline", f"actor_rollout_ref.model.share_prefix={shares}"]
        return metrics_of(command, Path(out))[1:]


def compare(name: str, workload: Workload, scratch: Path) -> None:
    model, data = scratch / name, scratch / "rows.parquet"
    write_random_checkpoint(model, name, SHAPE)
    write_data(data, workload, STEPS)
    steps: dict[bool, list[dict[str, float]]] = {True: [], False: []}
    for shares in (True, False) * ROUNDS:
        steps[shares] += steps_of(model, data, workload, shares)
    shared, unshared = (statistics.median(step["timing_s/update_actor"] for step in own) for own in steps.values())
    prompt, fed = steps[True][0]["prompt_length/mean"], workload.response_length - 1
    print(
        f"{name}, tower {'frozen' if workload.frozen_tower else 'trained'}: {shared:.2f} s shared and {unshared:.2f} s "
        f"unshared, {unshared / shared:.1f} times as long for {(prompt + fed) / (prompt / workload.n + fed):.1f} times "
        "the tokens"
    )


def main() -> None:
    workload = WORKLOADS["image-heavy"]
    with tempfile.TemporaryDirectory() as scratch:
        compare("tiny_qwen35", workload, Path(scratch))
        compare("tiny_qwen35", replace(workload, frozen_tower=False), Path(scratch))
        compare("tiny_qwen3vl", workload, Path(scratch))


if __name__ == "__main__":
    main()
