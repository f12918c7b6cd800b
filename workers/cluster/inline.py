"""Runs the workers in the driver's process, at world size 1, without Ray."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from workers.cluster.group import Pending, Pool, PoolShape, T
from workers.cluster.worker_process import WorkerProcess
from workers.device import count_devices, worker_environment
from workers.liveness import leftovers, node_probe
from workers.object_ref import LocalRef


class InlinePool:
    """A pool of one rank in the driver's process. `send` runs the call to its end before it returns."""

    is_inline = True

    def __init__(self) -> None:
        self.process = WorkerProcess(rank=0)

    def __len__(self) -> int:
        return 1

    def send(
        self, action: str, role: str, arguments: Sequence[tuple[Any, ...]], first_rank: int = 0
    ) -> Pending[list[Any]]:
        results = [getattr(self.process, action)(role, *rank_arguments) for rank_arguments in arguments]
        return lambda: results

    def cause_of_death(self, rank: int) -> str:
        return ""


class InlineExecutor:
    """An executor that runs all model roles in one `InlinePool`, and the rewards in another."""

    def __init__(self, env_vars: dict[str, str]) -> None:
        self.models, self.rewards = InlinePool(), InlinePool()
        self.session_id = leftovers.new_session_id()
        self._original_environment: dict[str, str | None] = {}
        self._export(env_vars)

    def devices_by_node(self, kind: str) -> list[int]:
        return [count_devices(kind)]

    def model_pools(self, kind: str, shapes: dict[str, PoolShape], defaults: dict[str, str]) -> dict[str, Pool]:
        self._export(worker_environment(kind, defaults))
        return dict.fromkeys(shapes, self.models)

    def reward_pool(self, count: int, gpus_each: float, shares_devices: bool, name: str = "reward") -> Pool:
        return self.rewards

    def share(self, value: T) -> LocalRef[T]:
        return LocalRef(value)

    def on_nodes(self, function: Callable[..., T], timeout_s: float, *arguments: Any) -> list[T]:
        return [function(self.session_id, *arguments)]

    def end_workers(self) -> None:
        node_probe.end(self.session_id)

    def release(self) -> None:
        """Closes and drops every worker. Under Ray their processes would end; here the process outlives the run."""
        for process in (self.rewards.process, self.models.process):
            for worker in process.workers.values():
                if hasattr(worker, "close"):
                    worker.close()
            process.workers.clear()
            if process.heartbeat:
                process.heartbeat.close()
        self.models, self.rewards, self.session_id = InlinePool(), InlinePool(), leftovers.new_session_id()

    def close(self) -> None:
        """Releases the workers, and restores the environment variables that the executor set."""
        self.release()
        for name, value in self._original_environment.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})

    def _export(self, variables: dict[str, str]) -> None:
        self._original_environment = {name: os.environ.get(name) for name in variables} | self._original_environment
        os.environ.update(variables)
