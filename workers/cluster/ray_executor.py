"""Runs the workers as Ray actors. The only module that imports Ray; see `loopback` before importing it."""

import contextlib
import logging
import math
import os
import site
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

import ray
from ray._private import ray_constants
from ray.exceptions import RayError, RayTaskError
from ray.runtime_env import RuntimeEnv
from ray.util.placement_group import PlacementGroup, placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from conf.errors import Refusal, RunFailure, suggest
from conf.schema import RayInitConfig
from workers.cluster.group import Pending, Pool, PoolShape, T
from workers.cluster.host import Host, WorkerError
from workers.cluster.loopback import bootstrap_home, is_own_cluster
from workers.device import HARDWARE, worker_environment

PLACEMENT_TIMEOUT_S, DEATH_NOTICE_S = 120, 3
TOKEN_CORES = 0.01  # What holds a node's place in a pool of CPU ranks.


@dataclass(frozen=True)
class Stored(Generic[T]):
    reference: "ray.ObjectRef[T]"

    def get(self) -> T:
        return ray.get(self.reference)


class DeviceHost(Host):
    def __init__(self, rank: int, resource: str) -> None:
        super().__init__(rank)
        self.address = ray.util.get_node_ip_address()
        self.accelerator = next(iter(ray.get_runtime_context().get_accelerator_ids().get(resource, [])), None)

    def share(self, value: T) -> Stored[T]:
        return Stored(ray.put(value))


class RayPool:
    def __init__(self, actors: list[Any]) -> None:
        self.actors = actors

    def __len__(self) -> int:
        return len(self.actors)

    def send(self, action: str, role: str, arguments: Sequence[tuple[Any, ...]]) -> Pending[list[Any]]:
        calls = [getattr(actor, action).remote(role, *own) for actor, own in zip(self.actors, arguments, strict=True)]

        def results() -> list[Any]:
            done, waiting = {}, calls
            while waiting:
                (call,), waiting = ray.wait(waiting)
                try:
                    done[call] = ray.get(call)
                except RayError as error:
                    raise _first_cause(role, calls, call, error) from None
            return [done[call] for call in calls]

        return results


def _first_cause(role: str, calls: list[Any], failed: Any, error: RayError) -> Exception:
    """A rank's death breaks the others' collectives, and Ray may report them first."""
    for call in ray.wait(calls, num_returns=len(calls), timeout=DEATH_NOTICE_S)[0]:
        try:
            ray.get(call)
        except RayError as other:
            if not isinstance(other, RayTaskError):
                failed, error = call, other
                break
    if isinstance(error, RayTaskError) and isinstance(error.cause, Refusal | RunFailure):
        return error.cause
    return WorkerError(f"{role} rank {calls.index(failed)} died or could not be called: {error}")


class RayExecutor:
    def __init__(self, env_vars: dict[str, str]) -> None:
        self.env_vars = env_vars
        self._gpus_taken = 0

    def devices_by_node(self, kind: str) -> list[int]:
        return [int(node["Resources"].get(HARDWARE[kind].label, 0)) for node in ray.nodes() if node["Alive"]]

    def model_pools(self, kind: str, shapes: dict[str, PoolShape], defaults: dict[str, str]) -> dict[str, Pool]:
        resource = HARDWARE[kind].label
        # Ray would give each rank one thread; the ranks have their nodes' cores to themselves.
        cores = [count for count in self.devices_by_node("cpu") if count] or [1]
        crowd = math.ceil(sum(shape.ranks for shape in shapes.values()) / len(cores))
        threads = max(1, min(cores) // max(crowd, *(shape.per_node for shape in shapes.values())))
        variables = {
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),
            **worker_environment(kind, defaults),
        }
        # Ray takes GPUs by a keyword of their own, and a rank reserves no core: on CPU, ranks may outnumber them.
        each = {"num_gpus": int(kind == "cuda"), "resources": {resource: 1} if kind == "npu" else {}}
        actor = ray.remote(num_cpus=0, runtime_env={"env_vars": variables | self.env_vars}, **each)(DeviceHost)
        pools: dict[str, Pool] = {}
        for role, shape in sorted(shapes.items(), key=lambda item: -item[1].per_node):
            group = self._reserve(shape, {resource: TOKEN_CORES if kind == "cpu" else shape.per_node})
            places = (PlacementGroupSchedulingStrategy(group, rank // shape.per_node) for rank in range(shape.ranks))
            pools[role] = RayPool(
                [actor.options(scheduling_strategy=place).remote(rank, resource) for rank, place in enumerate(places)]
            )
            self._gpus_taken += shape.ranks * (kind == "cuda")
        return pools

    def reward_pool(self, count: int, gpus_each: float) -> Pool:
        free = sum(self.devices_by_node("cuda")) - self._gpus_taken
        if count * gpus_each > free:
            raise Refusal(
                f"{count} reward workers need {count * gpus_each:g} GPUs, and the model leaves {free:g}. "
                "Lower reward.num_gpus or reward.num_workers."
            )
        # They reserve no core: they mostly wait, and must also fit beside the model on a laptop.
        actor = ray.remote(num_cpus=0, num_gpus=gpus_each)(Host)
        if not gpus_each:
            return RayPool([actor.remote(rank) for rank in range(count)])
        group = self._wait_for(placement_group([{"GPU": gpus_each}] * count), f"{count} x {gpus_each:g} GPUs")
        places = (PlacementGroupSchedulingStrategy(group, rank) for rank in range(count))
        return RayPool([actor.options(scheduling_strategy=place).remote(rank) for rank, place in enumerate(places)])

    def share(self, value: T) -> Stored[T]:
        return Stored(ray.put(value))

    def _reserve(self, shape: PoolShape, per_node: dict[str, float]) -> PlacementGroup:
        group = placement_group([per_node] * shape.nodes, strategy="STRICT_SPREAD")
        return self._wait_for(group, f"{per_node} on each of {shape.nodes} nodes")

    def _wait_for(self, group: PlacementGroup, wanted: str) -> PlacementGroup:
        if not group.wait(PLACEMENT_TIMEOUT_S):
            free = {name: ray.available_resources().get(name, 0) for name in group.bundle_specs[0]}
            raise Refusal(
                f"The Ray cluster did not free {wanted} within {PLACEMENT_TIMEOUT_S} s; it has {free} free in all. "
                "Wait for its other jobs, or join another cluster."
            )
        return group


@contextlib.contextmanager
def ray_executor(config: RayInitConfig) -> Iterator[RayExecutor]:
    """Leaving ends this job's workers, and the cluster too if it was started here."""
    try:
        RuntimeEnv(**_runtime_env(config))
    except (TypeError, ValueError) as error:
        raise Refusal(f"Ray refuses ray_kwargs.ray_init.runtime_env: {error} Correct or remove that part.") from None
    if unknown := config.runtime_env.keys() - RuntimeEnv.known_fields:  # Ray would take it for a plugin's, and go on.
        name = min(unknown)
        raise Refusal(f"Ray's runtime_env has no field {name}.{suggest(name, RuntimeEnv.known_fields)}")
    with contextlib.ExitStack() as stack:
        if is_own_cluster(config.address):
            home = stack.enter_context(bootstrap_home())
            stack.callback(ray.shutdown)
            _start_cluster(config, home)
        else:
            stack.callback(ray.shutdown)
            _join_cluster(config)
        yield RayExecutor(config.env_vars)


def _runtime_env(config: RayInitConfig, **variables: str) -> dict[str, Any]:
    return {**config.runtime_env, "env_vars": variables | config.env_vars}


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
            runtime_env=_runtime_env(config, HOME=home),
            logging_level=logging.WARNING,
        )
    finally:
        os.environ["HOME"] = home


def _join_cluster(config: RayInitConfig) -> None:
    if config.num_cpus is not None:
        raise Refusal("A running cluster has its own cores. Remove ray_kwargs.ray_init.num_cpus, or the address.")
    try:
        ray.init(address=config.address, runtime_env=_runtime_env(config), logging_level=logging.WARNING)
    except (ConnectionError, ValueError, RayError) as error:
        raise Refusal(
            f"Cannot join the Ray cluster at {config.address}: {error} "
            "Correct ray_kwargs.ray_init.address, or set it to null to start a cluster here."
        ) from None
