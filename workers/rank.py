"""What the roles in one process share: its device, its place among the pool's ranks, and the feature cache."""

import ipaddress
import os
import socket
import tempfile
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Protocol

import psutil
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from conf.errors import Refusal
from conf.layout_schema import FSDPConfig
from conf.schema import ModelConfig
from workers.cluster.host import Host
from workers.device import HARDWARE, Device, count_devices
from workers.models.feature_cache import FeatureCache
from workers.models.source import ModelSource

ROLE = "device"
# Ranks wait for each other while the slowest generates, loads or saves. NCCL's own limit is ten minutes.
COLLECTIVE_TIMEOUT = timedelta(hours=2)

# A file where all ranks are on one machine, else the first rank's address and port.
MeetingPoint = Path | tuple[str, int]


@dataclass(frozen=True)
class ModelSpec:
    """All that a role needs to build its model."""

    config: ModelConfig
    fsdp: FSDPConfig
    device: Device
    sequence_size: int
    seed: int
    is_critic: bool = False

    def source(self) -> ModelSource:
        return ModelSource(self.config, self.seed, self.is_critic)

    def shard_size(self, ranks: int) -> int:
        """As in verl, a size beyond the ranks means all of them."""
        return self.fsdp.fsdp_size if 0 < self.fsdp.fsdp_size < ranks else ranks


class Tenant(Protocol):
    def rest(self) -> None:
        """Another role takes the device: free what the config says to."""


class Rank:
    """The first worker of every model process."""

    def __init__(self, host: Host, size: int, device: Device, feature_cache_gb: float) -> None:
        self.host = host
        self.index = host.rank
        self.size = size
        self.device = device
        if not count_devices(device.kind):
            raise Refusal(
                f"PyTorch finds no {HARDWARE[device.kind].label} on {socket.gethostname()}, though Ray counts some. "
                "Check the driver there, and that PyTorch (with torch_npu for an NPU) was built for it."
            )
        device.select(host.accelerator)
        self.features = FeatureCache(int(feature_cache_gb * 2**30))
        self._tenant: Tenant | None = None
        self._store: dist.Store | None = None
        self._file: Path | None = None
        self._meshes: dict[tuple[str, int], DeviceMesh] = {}

    @staticmethod
    def of(host: Host) -> "Rank":
        return host.workers[ROLE]

    def address(self) -> str:
        return self.host.address

    def open_meeting_point(self, addresses: list[str]) -> MeetingPoint | None:
        """The first rank opens it. PyTorch's TCP store asks DNS for its peers' names, so one machine does without."""
        if self.index:
            return None
        if len(set(addresses)) == 1 or all(map(_is_loopback, addresses)):
            handle, file = tempfile.mkstemp(prefix="lookonce-ranks-")
            os.close(handle)
            self._file = Path(file)
            return self._file
        # Left to itself, the store would listen on every interface.
        family = socket.AF_INET6 if ":" in self.host.address else socket.AF_INET
        listener = socket.create_server((self.host.address, 0), family=family)
        point = (self.host.address, listener.getsockname()[1])
        self._store = dist.TCPStore(*point, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
        return point

    def join(self, point: MeetingPoint | None) -> None:
        """All ranks call it together. One that is alone needs no `point`."""
        if point is None:
            self._store = dist.HashStore()
        elif self._store is None:
            self._store = dist.FileStore(str(point), self.size) if isinstance(point, Path) else dist.TCPStore(*point)
        # Gloo would go by the host's name, which often resolves to loopback; NCCL would avoid loopback.
        is_local = _is_loopback(self.host.address)
        for interface, addresses in psutil.net_if_addrs().items():
            if ("127.0.0.1" if is_local else self.host.address) in (own.address for own in addresses):
                for library in ("GLOO", "NCCL") if is_local else ("GLOO",):
                    os.environ.setdefault(f"{library}_SOCKET_IFNAME", interface)
        backend = HARDWARE[self.device.kind].collectives
        dist.init_process_group(
            backend, store=self._store, rank=self.index, world_size=self.size, timeout=COLLECTIVE_TIMEOUT
        )

    def mesh(self, name: str, inner: int) -> DeviceMesh:
        """Dimension `name` joins runs of `inner` neighbours, who share a node if they fit on one."""
        if self._store is None:
            self.join(None)
        if (name, inner) not in self._meshes:
            shape = {"across": self.size // inner, name: inner} if inner < self.size else {name: inner}
            mesh = init_device_mesh(self.device.kind, tuple(shape.values()), mesh_dim_names=tuple(shape))
            self._meshes[name, inner] = mesh
        return self._meshes[name, inner]

    def take_turn(self, tenant: Tenant) -> None:
        """Roles move off the device only when another needs it, so a role's passes in a row move nothing."""
        if self._tenant is not None and self._tenant is not tenant:
            self._tenant.rest()
        self._tenant = tenant

    def enter_step(self, step: int) -> None:
        self.features.enter_step(step)

    def describe_device(self) -> str:
        return self.device.describe()

    def take_memory_peaks(self) -> dict[str, float]:
        return self.device.take_memory_peaks()

    def sees(self, path: Path) -> bool:
        return path.exists()

    def close(self) -> None:
        if self._store is not None:
            dist.destroy_process_group()
            self._store = None
        if self._file:
            self._file.unlink(missing_ok=True)


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:  # A node may be known by its name.
        return address == "localhost"
