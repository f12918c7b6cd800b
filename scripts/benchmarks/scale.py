"""Measures the fraction of a step spent in the driver and Ray, and how time and memory grow with the prompts."""

import contextlib
import os
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from scripts.benchmarks.workloads import MODEL, PROMPTS_PER_STEP, WORKLOADS, Workload, lookonce_command, write_data
from trainer.cli.compose import compose_runs
from trainer.metrics.step import StepMetrics
from trainer.plan.check import check_job
from trainer.roles.worker_groups import Roles
from trainer.step.ppo import PPOStep
from workers.cluster.executors import open_executor
from workers.cluster.group import WorkerGroup
from workers.cluster.loopback import prepare_environment
from workers.cluster.worker_process import WorkerProcess
from workers.models.tiny import write_random_checkpoint

STEPS = 4  # The first step is not counted.
# With these, glibc returns what is freed at once, so that resident memory follows the tensors. It costs time.
EXACT_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "65536"}


def _status_gib(name: str) -> float:
    return int(re.findall(rf"{name}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) / 2**20


class StepGauge:
    """A worker in a rank's process that measures the seconds spent in model calls, and the memory an update adds."""

    def __init__(self, process: WorkerProcess) -> None:
        import ray

        self.seconds = self.activations = 0.0
        process.label, fetch = self._watching, ray.get

        def fetching(*arguments: Any, **keywords: Any) -> Any:
            start = time.perf_counter()
            value = fetch(*arguments, **keywords)
            self.seconds -= time.perf_counter() - start  # This time is Ray's, though it falls within a model call.
            return value

        ray.get = fetching

    @contextlib.contextmanager
    def _watching(self, call: str) -> Iterator[None]:
        if call == "actor.update":
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
            before = _status_gib("VmRSS")
        start = time.perf_counter()
        yield
        if call.startswith(("actor.", "rollout.", "ref.")):
            self.seconds += time.perf_counter() - start
        if call == "actor.update":
            self.activations = _status_gib("VmHWM") - before

    def take(self) -> tuple[float, float]:
        """Returns the seconds since the last call, and the GiB that the last update added."""
        readings, self.seconds = (self.seconds, self.activations), 0.0
        return readings


def measure(scratch: Path, workload: Workload, factor: int, variables: dict[str, str], steps: int) -> list[float]:
    """Returns the medians of a step's seconds, the fraction spent outside model calls, and the update's GiB.

    The batch is `factor` times the usual one, and `variables` are set in the workers' environment.
    """
    data = scratch / "data.parquet"
    write_data(data, workload, (steps + 1) * factor)
    arguments = lookonce_command(scratch / "model", data, scratch / "out", workload, steps + 1)[3:]
    arguments = [argument for argument in arguments if not argument.startswith("data.train_batch_size")]
    arguments += [f"data.train_batch_size={PROMPTS_PER_STEP * factor}"]
    arguments += [f"actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu={PROMPTS_PER_STEP * workload.n}"]
    arguments += [f"+ray_kwargs.ray_init.runtime_env.env_vars.{name}={value}" for name, value in variables.items()]
    (config,) = compose_runs(arguments)
    job, readings = check_job(config), []
    with open_executor("ray", config.ray_kwargs.ray_init) as executor:
        roles = Roles(job, executor)
        roles.start()
        gauge = WorkerGroup("gauge", roles.pools["actor"], StepGauge)
        algorithm = PPOStep(job, roles)
        for step in range(1, steps + 1):
            start = time.perf_counter()
            roles.enter_step(step)
            algorithm.run(step, StepMetrics(step))
            seconds = time.perf_counter() - start
            ((working, activations),) = gauge.broadcast(StepGauge.take)
            readings.append((seconds, 1 - working / seconds, activations))
    return [median(column) for column in zip(*readings[1:], strict=True)]


def main() -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"
    prepare_environment(None)
    with tempfile.TemporaryDirectory() as folder:
        scratch, workload = Path(folder), WORKLOADS["image-heavy"]
        write_random_checkpoint(scratch / "model", "tiny_qwen3vl", MODEL)
        print(f"{'prompts':>8}{'step s':>10}{'driver and Ray':>16}{'update GiB':>12}")
        for factor in (1, 10):
            seconds, overhead, _ = measure(scratch, workload, factor, {}, STEPS)
            activations = measure(scratch, workload, factor, EXACT_MEMORY, 2)[2]
            print(f"{PROMPTS_PER_STEP * factor:8}{seconds:10.2f}{overhead:16.1%}{activations:12.2f}", flush=True)


if __name__ == "__main__":
    main()
