"""How much memory the job's devices and nodes have: as set, as found here, or as usual."""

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
    device: float  # Bytes. On CPU, a rank's share of the host's.
    host: float
    origin: str  # Of the device's size.

    @classmethod
    def of(cls, config: Config, reported: int | None = None) -> "Capacity":
        """`reported` is a device's size as the job's ranks found it."""
        trainer = config.trainer
        ranks = trainer.n_gpus_per_node or 1
        # A laptop's one GPU says nothing about a job for nodes of eight.
        is_like_a_node = trainer.device == "cpu" or count_devices(trainer.device) >= ranks
        host = psutil.virtual_memory().total if is_like_a_node else _LARGEST_USUAL_HOST_GIB * GIB
        if trainer.device_memory_gb:
            return cls(trainer.device_memory_gb * GIB, host, "as set")
        if trainer.device == "cpu":
            return cls(host / ranks, host, "a rank's share of this machine's memory")
        if reported:
            return cls(reported, host, "as the ranks found")
        if is_like_a_node:
            return cls(device_memory(trainer.device), host, "as found here")
        origin = f"the usual {HARDWARE[trainer.device].label}; trainer.device_memory_gb sets another size"
        return cls(_USUAL_DEVICE_GIB[trainer.device] * GIB, host, origin)
