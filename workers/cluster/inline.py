"""Runs the workers in the driver's process, at world size 1, without Ray."""

from dataclasses import dataclass
from typing import Any, Generic

from workers.cluster.group import Pending, Process, T
from workers.cluster.host import Host


@dataclass(frozen=True)
class Local(Generic[T]):
    value: T

    def get(self) -> T:
        return self.value


class InlineProcess:
    def __init__(self) -> None:
        self.host = Host(rank=0)

    def send(self, action: str, role: str, *arguments: Any) -> Pending[Any]:
        result = getattr(self.host, action)(role, *arguments)
        return lambda: result


class InlineExecutor:
    def __init__(self) -> None:
        self.models, self.rewards = InlineProcess(), InlineProcess()

    def model_processes(self, device: str) -> list[Process]:
        return [self.models]

    def reward_processes(self, count: int, gpus_each: float) -> list[Process]:
        return [self.rewards]

    def share(self, value: T) -> Local[T]:
        return Local(value)

    def close(self) -> None:
        """Under Ray, a worker's own processes end with it; here the host outlives the run."""
        for worker in self.rewards.host.workers.values():
            worker.close()
