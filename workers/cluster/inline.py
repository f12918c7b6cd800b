"""Runs the workers in the driver's process, at world size 1, without Ray."""

import os
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from workers.cluster.group import Pending, Pool, PoolShape, T
from workers.cluster.worker_process import WorkerProcess
from workers.device import count_devices, worker_environment
from workers.liveness import node_probe
from workers.object_ref import LocalRef


class InlinePool:
    def __init__(self) -> None:
        self.host = WorkerProcess(rank=0)

    def __len__(self) -> int:
        return 1

    def send(self, action: str, role: str, arguments: Sequence[tuple[Any, ...]]) -> Pending[list[Any]]:
        results = [getattr(self.host, action)(role, *own) for own in arguments]
        return lambda: results

    def cause_of_death(self, rank: int) -> str:
        return ""


class InlineExecutor:
    def __init__(self, env_vars: dict[str, str]) -> None:
        self.models, self.rewards = InlinePool(), InlinePool()
        self.watch = secrets.token_hex(8)
        self._replaced: dict[str, str | None] = {}
        self._export(env_vars)

    def devices_by_node(self, kind: str) -> list[int]:
        return [count_devices(kind)]

    def model_pools(self, kind: str, shapes: dict[str, PoolShape], defaults: dict[str, str]) -> dict[str, Pool]:
        self._export(worker_environment(kind, defaults))
        return dict.fromkeys(shapes, self.models)

    def reward_pool(self, count: int, gpus_each: float, shares_devices: bool) -> Pool:
        return self.rewards

    def share(self, value: T) -> LocalRef[T]:
        return LocalRef(value)

    def on_nodes(self, function: Callable[..., T], timeout_s: float, *arguments: Any) -> list[T]:
        return [function(self.watch, *arguments)]

    def end_workers(self) -> None:
        node_probe.end(self.watch)

    def release(self) -> None:
        """Under Ray, all that a worker holds ends with its process; here the process outlives the run."""
        for host in (self.rewards.host, self.models.host):
            for worker in host.workers.values():
                if hasattr(worker, "close"):
                    worker.close()
            host.workers.clear()
            if host.pulse:
                host.pulse.close()
        self.models, self.rewards, self.watch = InlinePool(), InlinePool(), secrets.token_hex(8)

    def close(self) -> None:
        self.release()
        for name, value in self._replaced.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})

    def _export(self, variables: dict[str, str]) -> None:
        self._replaced = {name: os.environ.get(name) for name in variables} | self._replaced
        os.environ.update(variables)
