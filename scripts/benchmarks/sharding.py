"""Measures the memory of each rank's process while it loads a model and takes a step, on 1 and 4 ranks under Ray."""

import ctypes
import math
import re
import tempfile
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

from trainer.cli.compose import compose_runs
from trainer.metrics.step import StepMetrics
from trainer.plan.check import check_job
from trainer.roles.worker_groups import Roles
from trainer.step.ppo import PPOStep
from workers.cluster.executors import open_executor
from workers.cluster.group import WorkerGroup
from workers.cluster.loopback import prepare_environment
from workers.cluster.worker_process import WorkerProcess
from workers.models.tiny import Shape, write_random_checkpoint

MODEL = Shape(
    hidden=1280,
    layers=20,
    heads=16,
    kv_heads=4,
    vision_width=512,
    vision_blocks=8,
    vocabulary=65536,
    initial_scale=0.02,
)
GIB = 2**30


def resident(field: str) -> int:
    """Returns this process's resident bytes, mapped files included: the current value (VmRSS) or the peak (VmHWM)."""
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


class MemoryGauge:
    """A worker in a rank's process that reads how far the process's memory has grown since the worker started."""

    def __init__(self, process: WorkerProcess) -> None:
        self.readings: dict[str, int] = {}
        self.idle = self._held()
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        # Weights, gradients and both moments exist at this moment.
        register_optimizer_step_post_hook(lambda *_: self.readings.update(stepping=self._held() - self.idle))

    def after_loading(self) -> None:
        self.readings |= {"loading": resident("VmHWM") - self.idle, "loaded": self._held() - self.idle}

    def read(self) -> dict[str, int]:
        return self.readings | {"peak": resident("VmHWM") - self.idle}

    def _held(self) -> int:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # Freed memory that the allocator still has is not in use.
        return resident("VmRSS")


def measure(model: Path, ranks: int) -> dict[str, int]:
    """Returns each reading's maximum over the ranks, the bytes of one layer, and the number of parameters."""
    arguments = ["recipe=smoke", "device=cpu", f"actor_rollout_ref.model.path={model}"]
    arguments += ["actor_rollout_ref.actor.use_kl_loss=false", "trainer.skip_unneeded_work=false"]
    (config,) = compose_runs([*arguments, f"trainer.n_gpus_per_node={ranks}", "data.max_response_length=2"])
    job = check_job(config)
    with open_executor("ray", config.ray_kwargs.ray_init) as executor:
        roles = Roles(job, executor)
        gauges = WorkerGroup("gauge", roles.pools["actor"], MemoryGauge)
        gauges.wait_until_started()
        roles.start()
        gauges.broadcast(MemoryGauge.after_loading)
        PPOStep(job, roles).run(1, StepMetrics(1))
        readings = gauges.broadcast(MemoryGauge.read)
    sizes = {name: math.prod(shape) for name, shape in job.models["actor"].shapes.items()}
    layer = 4 * sum(size for name, size in sizes.items() if ".layers.0." in name)
    return {name: max(reading[name] for reading in readings) for name in readings[0]} | {
        "layer": layer,
        "size": sum(sizes.values()),
    }


def main() -> None:
    prepare_environment(None)
    with tempfile.TemporaryDirectory() as scratch:
        write_random_checkpoint(Path(scratch), "tiny_qwen3vl", MODEL)
        results = {ranks: measure(Path(scratch), ranks) for ranks in (1, 4)}
    print(f"{results[1]['size'] / 1e6:.0f}M parameters in fp32; a layer is {results[1]['layer'] / GIB:.3f} GiB")
    columns = ("loading", "loaded", "stepping", "peak")
    print("GiB a rank" + "".join(f"{column:>10}" for column in columns))
    for ranks, readings in results.items():
        print(f"{ranks:<10}" + "".join(f"{readings[column] / GIB:10.3f}" for column in columns))
    ratio = results[4]["stepping"] / results[1]["stepping"]
    extra = (results[4]["loading"] - results[4]["loaded"]) / results[4]["layer"]
    print(
        f"One of 4 ranks holds {ratio:.0%} of what a lone rank does; loading took {extra:.2f} layers beyond its shards"
    )


if __name__ == "__main__":
    main()
