"""What the roles in one process share: its device, its place among the pool's ranks, and the feature cache."""

import contextlib
import socket
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.profiler import profile, record_function

from conf.errors import Refusal
from conf.layout_schema import FSDPConfig
from conf.schema import ModelConfig
from workers.batch import Group
from workers.cluster.group import T
from workers.cluster.host import Host
from workers.cluster.link import Link
from workers.cluster.meeting import COLLECTIVE_TIMEOUT, MeetingPoint, Meetings, choose_interface
from workers.device import HARDWARE, Device, count_devices, device_memory, gpu_problem
from workers.models.families.base import Grid
from workers.models.feature_cache import FeatureCache
from workers.models.source import ModelSource
from workers.training.megatron.spec import MegatronSpec

ROLE = "device"
_set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout  # Private in torch 2.11.


@dataclass(frozen=True)
class ModelSpec:
    """All that a role needs to build its model."""

    config: ModelConfig
    fsdp: FSDPConfig
    device: Device
    sequence_size: int
    seed: int
    is_critic: bool = False
    megatron: MegatronSpec | None = None  # If set, `fsdp` is not read, and the sequence size is its context size.

    @property
    def ranks_per_row(self) -> int:
        """Neighbours that get the same micro-batches."""
        return self.sequence_size * (self.megatron.sizes.tensor if self.megatron else 1)

    @property
    def stages(self) -> int:
        return self.megatron.sizes.pipeline if self.megatron else 1

    def source(self) -> ModelSource:
        return ModelSource(self.config, self.seed, self.is_critic)

    def shard_size(self, ranks: int) -> int:
        """As in verl, a size beyond the ranks means all of them."""
        return self.fsdp.fsdp_size if 0 < self.fsdp.fsdp_size < ranks else ranks


class Tenant(Protocol):
    def rest(self) -> None:
        """Another role takes the device: free what the config says to."""


class WatchedCache(FeatureCache):
    """Only the rank knows which images a frozen tower had to compute, and the FLOP count needs them."""

    def __init__(self, capacity_bytes: int) -> None:
        super().__init__(capacity_bytes)
        self.missed: list[str] = []  # Each key ends in its image's own.

    def enter_step(self, step: int) -> None:
        super().enter_step(step)
        self.missed = []

    def fetch(self, key: str, compute: Callable[[], list[Tensor]]) -> list[Tensor]:
        def noted() -> list[Tensor]:
            self.missed.append(key)
            return compute()

        return super().fetch(key, noted)

    def missed_grids(self, groups: Iterable[Group]) -> list[Grid]:
        """One for each miss of an image of these groups."""
        grids = {image.key: image.grid for group in groups for image in group.prompt.images}
        return [grid for key in self.missed for own, grid in grids.items() if key.endswith(own)]


class Rank:
    """The first worker of every model process."""

    link: Link  # From the actor to an engine in another pool.

    def __init__(self, host: Host, size: int, device: Device, feature_cache_gb: float) -> None:
        self.host = host
        self.index = host.rank
        self.size = size
        self.device = device
        if not count_devices(device.kind):
            usual = "Check the driver there, and that PyTorch (with torch_npu for an NPU) was built for it."
            raise Refusal(
                f"PyTorch finds no {HARDWARE[device.kind].label} on {socket.gethostname()}, though Ray counts some. "
                f"{(device.kind == 'cuda' and gpu_problem()) or usual}"
            )
        device.select(host.accelerator)
        choose_interface(host.address)
        self.meetings = Meetings(host.address)
        self.on_close = contextlib.ExitStack()
        self.features = WatchedCache(int(feature_cache_gb * 2**30))
        self._tenant: Tenant | None = None
        self._profiler: profile | None = None
        self._store: dist.Store | None = None
        self._meshes: dict[tuple[str, int], DeviceMesh] = {}

    @staticmethod
    def of(host: Host) -> "Rank":
        return host.workers[ROLE]

    def address(self) -> str:
        return self.host.address

    def open_meeting_point(self, addresses: list[str]) -> MeetingPoint | None:
        """The first rank opens it."""
        return None if self.index else self.meetings.open(addresses)

    def join(self, point: MeetingPoint | None) -> None:
        """All ranks call it together. One that is alone needs no `point`."""
        self._store = point.connect(self.size) if point else dist.HashStore()
        backend = HARDWARE[self.device.kind].collectives
        dist.init_process_group(
            backend, store=self._store, rank=self.index, world_size=self.size, timeout=COLLECTIVE_TIMEOUT
        )

    def join_if_alone(self) -> None:
        if self._store is None:
            self.join(None)

    def join_link(self, member: int | None, point: MeetingPoint, members: int) -> None:
        if member is not None:
            self.link = Link(point, member, members, self.device.kind)

    def exchange(self, value: T) -> list[T]:
        """Every rank's value, once all have called."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def mesh(self, name: str, inner: int) -> DeviceMesh:
        """Dimension `name` joins runs of `inner` neighbours, who share a node if they fit on one."""
        self.join_if_alone()
        if (name, inner) not in self._meshes:
            shape = {"across": self.size // inner, name: inner} if inner < self.size else {name: inner}
            mesh = init_device_mesh(self.device.kind, tuple(shape.values()), mesh_dim_names=tuple(shape))
            for group in mesh.get_all_groups():  # They do not inherit the world's.
                _set_timeout(COLLECTIVE_TIMEOUT, group)
            self._meshes[name, inner] = mesh
        return self._meshes[name, inner]

    def take_turn(self, tenant: Tenant) -> None:
        """Roles move off the device only when another needs it, so a role's passes in a row move nothing."""
        if self._tenant is not None and self._tenant is not tenant:
            self._tenant.rest()
        self._tenant = tenant

    def enter_step(self, step: int) -> None:
        self.features.enter_step(step)

    def start_trace(self) -> None:
        self._profiler, self.host.label = self.device.profiler(), record_function
        self._profiler.start()

    def finish_trace(self, folder: Path, pool: str) -> None:
        profiler = self._stop_trace()
        assert profiler
        folder.mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(str(folder / f"{pool}_rank{self.index}.json.gz"))

    def describe_device(self) -> str:
        return self.device.describe()

    def device_bytes(self) -> int:
        return device_memory(self.device.kind)

    def take_memory_peaks(self) -> dict[str, float]:
        return self.device.take_memory_peaks()

    def sees(self, path: Path) -> bool:
        return path.exists()

    def close(self) -> None:
        self._stop_trace()  # Inline, the process outlives a step that failed.
        self.on_close.close()
        if self._store is not None:
            dist.destroy_process_group()
            self._store = None
        self.meetings.close()

    def _stop_trace(self) -> profile | None:
        profiler, self._profiler, self.host.label = self._profiler, None, contextlib.nullcontext
        if profiler:
            profiler.stop()
        return profiler
