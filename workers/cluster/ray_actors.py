"""The classes that run as Ray actors. Nothing here imports PyTorch, so a heartbeat can start before that import."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

import ray

from workers.cluster.group import T
from workers.cluster.worker_process import WorkerProcess
from workers.liveness import node_probe


@dataclass(frozen=True)
class RayObjectRef(Generic[T]):
    """A reference to a value in Ray's object store."""

    reference: "ray.ObjectRef[T]"

    def get(self) -> T:
        return ray.get(self.reference)


class RayWorkerProcess(WorkerProcess):
    """A worker process that runs as a Ray actor."""

    def node_id(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def share(self, value: T) -> RayObjectRef[T]:
        return RayObjectRef(ray.put(value))


class DeviceWorkerProcess(RayWorkerProcess):
    """The Ray actor of a model rank. It knows its node's address and the accelerator that Ray assigned to it."""

    def __init__(self, rank: int, resource: str) -> None:
        super().__init__(rank)
        self.address = ray.util.get_node_ip_address()
        self.accelerator = next(iter(ray.get_runtime_context().get_accelerator_ids().get(resource, [])), None)

    def place(self) -> tuple[str, str | None]:
        """Returns the ids of this rank's node and accelerator."""
        return self.node_id(), self.accelerator


class NodeWatcher:
    """Runs the watchdog's probes on one node that has workers. When it ends, that node's workers are killed."""

    def __init__(self, session_id: str) -> None:
        self.session_id = session_id
        self.guard = node_probe.start_guard(session_id)

    def call(self, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        return function(self.session_id, *arguments)
