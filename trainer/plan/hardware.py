"""Finds the memory of the job's devices and nodes: from the config, from this machine, or from typical sizes."""

from dataclasses import dataclass

import psutil

from conf.schema import Config
from workers.device import HARDWARE, count_devices, device_memory

GIB = 2**30
USUAL_RANKS_PER_NODE = 8
_USUAL_DEVICE_GIB = {"cuda": 80, "npu": 64}
_LARGEST_USUAL_HOST_GIB = 2048


@dataclass(frozen=True)
class Capacity:
    """The bytes of memory on one device and on one node."""

    device: float  # On CPU, this is the host's memory divided by its ranks.
    host: float
    origin: str  # Where the device's size came from, as the plan prints it.

    @classmethod
    def from_config(cls, config: Config, reported: int | None = None) -> "Capacity":
        """Returns the capacity for a job.

        `reported` is the device size that its ranks measured, if they have started.
        """
        trainer = config.trainer
        ranks = trainer.n_gpus_per_node or 1
        # A laptop's one GPU says nothing about a job for nodes of eight.
        resembles_a_node = trainer.device == "cpu" or count_devices(trainer.device) >= ranks
        host = psutil.virtual_memory().total if resembles_a_node else _LARGEST_USUAL_HOST_GIB * GIB
        if trainer.device_memory_gb:
            return cls(trainer.device_memory_gb * GIB, host, "as set")
        if trainer.device == "cpu":
            return cls(host / ranks, host, "a rank's share of this machine's memory")
        if reported:
            return cls(reported, host, "as the ranks found")
        if resembles_a_node:
            return cls(device_memory(trainer.device), host, "as found here")
        origin = f"the usual {HARDWARE[trainer.device].label}; trainer.device_memory_gb sets another size"
        return cls(_USUAL_DEVICE_GIB[trainer.device] * GIB, host, origin)
