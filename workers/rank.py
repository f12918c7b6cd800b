"""The parallel context of a model process: its device, its process groups and its feature cache."""

import contextlib
import socket
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Protocol

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.profiler import profile, record_function

from conf.errors import ConfigError
from workers import fast_paths
from workers.batch import Group
from workers.checksums import checksums
from workers.cluster.group import T
from workers.cluster.rendezvous import COLLECTIVE_TIMEOUT, Rendezvous, StoreAddress, choose_interface
from workers.cluster.weight_update_group import WeightUpdateGroup
from workers.cluster.worker_process import WorkerProcess
from workers.device import HARDWARE, Device, count_devices, device_memory, gpu_problem
from workers.models.families.base import Grid
from workers.models.feature_cache import FeatureCache

ROLE = "device"
_set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout  # Private in torch 2.11.


class ColocatedRole(Protocol):
    """A role that takes turns with others on one device."""

    def release_device(self) -> None:
        """Offloads or frees what the config says to, because another role is about to use the device."""


class MissRecordingCache(FeatureCache):
    """A feature cache that records its misses, since the FLOP count includes the images that had to be computed."""

    def __init__(self, capacity_bytes: int) -> None:
        super().__init__(capacity_bytes)
        self.missed: list[str] = []  # Each cache key ends in the key of its image.

    def enter_step(self, step: int) -> None:
        super().enter_step(step)
        self.missed = []

    def fetch(self, key: str, compute: Callable[[], list[Tensor]]) -> list[Tensor]:
        def record_and_compute() -> list[Tensor]:
            self.missed.append(key)
            return compute()

        return super().fetch(key, record_and_compute)

    def missed_grids(self, groups: Iterable[Group]) -> list[Grid]:
        """Returns the image's grid for each recorded miss that belongs to these groups."""
        grids = {image.key: image.grid for group in groups for image in group.images}
        return [grid for key in self.missed for image_key, grid in grids.items() if key.endswith(image_key)]


class RankContext:
    """The state that all roles in one model process have in common. It is created before any of them."""

    weight_update_group: WeightUpdateGroup  # It carries weights from the actor to an engine in another pool.

    def __init__(self, worker_process: WorkerProcess, size: int, device: Device, feature_cache_gb: float) -> None:
        self.worker_process = worker_process
        self.index = worker_process.rank
        self.size = size
        self.device = device
        if not count_devices(device.kind):
            usual = "Check the driver there, and that PyTorch (with torch_npu for an NPU) was built for it."
            raise ConfigError(
                f"PyTorch finds no {HARDWARE[device.kind].label} on {socket.gethostname()}, though Ray counts some. "
                f"{(device.kind == 'cuda' and gpu_problem()) or usual}"
            )
        device.select(worker_process.accelerator)
        choose_interface(worker_process.address)
        self.rendezvous = Rendezvous(worker_process.address, worker_process.session_id)
        self.on_close = contextlib.ExitStack()
        self.features = MissRecordingCache(int(feature_cache_gb * 2**30))
        self._device_holder: ColocatedRole | None = None
        self._profiler: profile | None = None
        self._store: dist.Store | None = None
        self._meshes: dict[tuple[str, int], DeviceMesh] = {}

    @staticmethod
    def of(worker_process: WorkerProcess) -> "RankContext":
        return worker_process.workers[ROLE]

    def address(self) -> str:
        return self.worker_process.address

    def open_store(self, addresses: list[str]) -> StoreAddress | None:
        """Opens a rendezvous store for the ranks at `addresses` on rank 0, and returns None on the other ranks."""
        return None if self.index else self.rendezvous.open(addresses)

    def init_process_group(self, store: StoreAddress | None) -> None:
        """Creates the pool's process group. All ranks call it together; a single rank needs no `store`."""
        self._store = store.connect(self.size) if store else dist.HashStore()
        backend = HARDWARE[self.device.kind].collectives
        dist.init_process_group(
            backend, store=self._store, rank=self.index, world_size=self.size, timeout=COLLECTIVE_TIMEOUT
        )

    def ensure_process_group(self) -> None:
        """Creates a process group for a pool of one rank, which gets none until something needs it."""
        if self._store is None:
            self.init_process_group(None)

    def join_weight_update_group(self, member: int | None, store: StoreAddress, members: int) -> None:
        """Joins the weight-update group with rank `member`. A rank whose `member` is None stays out."""
        if member is not None:
            self.weight_update_group = WeightUpdateGroup(store, member, members, self.device.kind)

    def all_gather(self, value: T) -> list[T]:
        """Returns the value that each rank passed, once all ranks have called."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def mesh(self, name: str, inner: int) -> DeviceMesh:
        """Returns a device mesh whose last dimension, `name`, has `inner` consecutive ranks, to keep it on a node."""
        self.ensure_process_group()
        if (name, inner) not in self._meshes:
            shape = {"across": self.size // inner, name: inner} if inner < self.size else {name: inner}
            mesh = init_device_mesh(self.device.kind, tuple(shape.values()), mesh_dim_names=tuple(shape))
            for group in mesh.get_all_groups():  # A mesh's groups do not inherit the default group's timeout.
                _set_timeout(COLLECTIVE_TIMEOUT, group)
            self._meshes[name, inner] = mesh
        return self._meshes[name, inner]

    def acquire_device(self, role: ColocatedRole) -> None:
        """Gives the device to `role`, and has its last holder release it. Repeated calls by one role move nothing."""
        if self._device_holder is not None and self._device_holder is not role:
            self._device_holder.release_device()
        self._device_holder = role

    def enter_step(self, step: int) -> None:
        self.features.enter_step(step)

    def start_trace(self) -> None:
        self._profiler, self.worker_process.label = self.device.profiler(), record_function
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

    def failed_fast_paths(self) -> dict[str, str]:
        return fast_paths.failures()

    def path_exists(self, path: Path) -> bool:
        return path.exists()

    def checksums(self, files: list[Path]) -> list[str | OSError]:
        return checksums(files)

    def close(self) -> None:
        self._stop_trace()  # Inline, the process outlives a step that failed.
        self.on_close.close()
        if self._store is not None:
            dist.destroy_process_group()
            self._store = None
        self.rendezvous.close()

    def _stop_trace(self) -> profile | None:
        profiler, self._profiler, self.worker_process.label = self._profiler, None, contextlib.nullcontext
        if profiler:
            profiler.stop()
        return profiler
