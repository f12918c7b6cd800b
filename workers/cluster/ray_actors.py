"""What Ray runs. None of it imports PyTorch, so that a process can be watched before it does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

import ray

from workers.cluster.group import T
from workers.cluster.worker_process import WorkerProcess
from workers.liveness import node_probe


@dataclass(frozen=True)
class RayObjectRef(Generic[T]):
    reference: "ray.ObjectRef[T]"

    def get(self) -> T:
        return ray.get(self.reference)


class RayWorkerProcess(WorkerProcess):
    def node_id(self) -> str:
        return ray.get_runtime_context().get_node_id()


class DeviceWorkerProcess(RayWorkerProcess):
    def __init__(self, rank: int, resource: str) -> None:
        super().__init__(rank)
        self.address = ray.util.get_node_ip_address()
        self.accelerator = next(iter(ray.get_runtime_context().get_accelerator_ids().get(resource, [])), None)

    def place(self) -> tuple[str, str | None]:
        return self.node_id(), self.accelerator

    def share(self, value: T) -> RayObjectRef[T]:
        return RayObjectRef(ray.put(value))


class NodeWatcher:
    """One on each node that has workers. They end when it does."""

    def __init__(self, watch: str) -> None:
        self.watch = watch
        self.guard = node_probe.start_guard(watch)

    def call(self, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        return function(self.watch, *arguments)
