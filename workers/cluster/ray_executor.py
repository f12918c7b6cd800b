"""Runs the workers as Ray actors. The only module that imports Ray; see `loopback` before importing it."""

import contextlib
import logging
import os
import site
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

import ray
from ray._private import ray_constants
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from conf.errors import Refusal, RunFailure
from conf.schema import RayInitConfig
from workers.cluster.group import Pending, Process, T
from workers.cluster.host import Host, WorkerError
from workers.cluster.loopback import bootstrap_home, is_own_cluster
from workers.device import ray_resources

PLACEMENT_TIMEOUT_S = 120


@dataclass(frozen=True)
class Stored(Generic[T]):
    reference: "ray.ObjectRef[T]"

    def get(self) -> T:
        return ray.get(self.reference)


class RayProcess:
    def __init__(self, rank: int, **options: Any) -> None:
        self.rank = rank
        self.actor: Any = ray.remote(Host).options(**options).remote(rank)

    def send(self, action: str, role: str, *arguments: Any) -> Pending[Any]:
        reference = getattr(self.actor, action).remote(role, *arguments)

        def result() -> Any:
            try:
                return ray.get(reference)
            except RayError as error:
                if isinstance(error, RayTaskError) and isinstance(error.cause, Refusal | RunFailure):
                    raise error.cause from None
                raise WorkerError(f"{role} rank {self.rank} died or could not be called: {error}") from None

        return result


class RayExecutor:
    _gpus_taken = 0.0

    def model_processes(self, device: str) -> list[Process]:
        bundle = ray_resources(device)
        # Ray would give the rank one thread; it has its node's cores to itself.
        cores = min(int(node["Resources"]["CPU"]) for node in self._nodes_with(bundle))
        threads = os.environ.get("OMP_NUM_THREADS", str(cores))
        process = RayProcess(
            rank=0,
            num_cpus=bundle["CPU"],
            num_gpus=bundle.get("GPU", 0),
            scheduling_strategy=self._reserve(bundle),
            runtime_env={"env_vars": {"OMP_NUM_THREADS": threads}},
        )
        self._gpus_taken += bundle.get("GPU", 0)
        return [process]

    def reward_processes(self, count: int, gpus_each: float) -> list[Process]:
        free = ray.cluster_resources().get("GPU", 0) - self._gpus_taken
        if count * gpus_each > free:
            raise Refusal(
                f"{count} reward workers need {count * gpus_each:g} GPUs, and the model leaves {free:g}. "
                "Lower reward.num_gpus or reward.num_workers."
            )
        # They reserve no core: they mostly wait, and must also fit beside the model on a laptop.
        return [RayProcess(rank, num_cpus=0, num_gpus=gpus_each) for rank in range(count)]

    def share(self, value: T) -> Stored[T]:
        return Stored(ray.put(value))

    def _nodes_with(self, bundle: dict[str, float]) -> list[dict[str, Any]]:
        nodes = [
            node
            for node in ray.nodes()
            if node["Alive"] and all(node["Resources"].get(name, 0) >= amount for name, amount in bundle.items())
        ]
        if not nodes:
            found = {name: ray.cluster_resources().get(name, 0) for name in bundle}
            raise Refusal(f"A rank needs {bundle} on one node, and the Ray cluster has {found}. Choose another device.")
        return nodes

    def _reserve(self, bundle: dict[str, float]) -> PlacementGroupSchedulingStrategy:
        group = placement_group([bundle])
        try:
            ray.get(group.ready(), timeout=PLACEMENT_TIMEOUT_S)
        except GetTimeoutError:
            raise Refusal(
                f"The Ray cluster did not free {bundle} within {PLACEMENT_TIMEOUT_S} s. "
                "Wait for its other jobs, or join another cluster."
            ) from None
        return PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=0)


@contextlib.contextmanager
def ray_executor(config: RayInitConfig) -> Iterator[RayExecutor]:
    """Leaving ends this job's workers, and the cluster too if it was started here."""
    with contextlib.ExitStack() as stack:
        if is_own_cluster(config.address):
            home = stack.enter_context(bootstrap_home())
            stack.callback(ray.shutdown)
            _start_cluster(config, home)
        else:
            stack.callback(ray.shutdown)
            _join_cluster(config)
        yield RayExecutor()


def _start_cluster(config: RayInitConfig, ray_home: Path) -> None:
    if ray_constants.ENABLE_RAY_CLUSTER:
        raise Refusal(
            "Ray was imported before LookOnce could confine it to loopback. "
            "Set RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 in the environment, or import Ray later."
        )
    home = str(Path.home())
    # Packages installed with `pip --user` are found through HOME too.
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ["HOME"] = str(ray_home)
    try:
        ray.init(
            address="local",
            include_dashboard=False,
            num_cpus=config.num_cpus,
            runtime_env={"env_vars": {"HOME": home}},
            logging_level=logging.WARNING,
        )
    finally:
        os.environ["HOME"] = home


def _join_cluster(config: RayInitConfig) -> None:
    if config.num_cpus is not None:
        raise Refusal("A running cluster has its own cores. Remove ray_kwargs.ray_init.num_cpus, or the address.")
    try:
        ray.init(address=config.address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError, RayError) as error:
        raise Refusal(
            f"Cannot join the Ray cluster at {config.address}: {error} "
            "Correct ray_kwargs.ray_init.address, or set it to null to start a cluster here."
        ) from None
