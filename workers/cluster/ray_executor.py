"""Runs the workers as Ray actors. See `loopback` before importing it."""

import contextlib
import functools
import logging
import math
import os
import queue
import re
import signal
import site
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.runtime_env import RuntimeEnv
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from conf.errors import ConfigError, RunFailure, suggest
from conf.schema import RayInitConfig
from workers import own_packages
from workers.cluster.group import Pending, Pool, PoolShape, T
from workers.cluster.loopback import bootstrap_home, starts_local_cluster
from workers.cluster.ray_actors import DeviceWorkerProcess, NodeWatcher, RayObjectRef, RayWorkerProcess
from workers.cluster.ray_lifetime import children_in_own_groups, guard_raylet
from workers.cluster.worker_process import CallFailure
from workers.device import HARDWARE, worker_environment
from workers.liveness import leftovers, node_probe
from workers.visible_devices import NO_DEVICES

PLACEMENT_TIMEOUT_S, DEATH_NOTICE_S, KILL_GRACE_S, END_TIMEOUT_S = 120, 3, 2, 10
PLACEHOLDER_CORES = 0.01  # A pool of CPU ranks reserves this much of each node, only to be placed on it.
WAKE_EVERY_S = 0.1  # A waiting driver returns from Ray this often, since Python handles signals only then.
_SETUP_HOOK = "worker_process_setup_hook"

# No actor reserves a core. With task events, Ray would keep a record of each call, in the driver and on the head node.
_actor = functools.partial(ray.remote, num_cpus=0, enable_task_events=False)


class RayPool:
    """A pool whose worker processes are Ray actors."""

    is_inline = False

    def __init__(self, actors: list[Any], lost_watchers: list[str]) -> None:
        self.actors = actors
        self.lost_watchers = lost_watchers
        self.has_ended = False

    def __len__(self) -> int:
        return len(self.actors)

    def send(
        self, action: str, role: str, arguments: Sequence[tuple[Any, ...]], first_rank: int = 0
    ) -> Pending[list[Any]]:
        calls = [
            getattr(self.actors[rank], action).remote(role, *rank_arguments)
            for rank, rank_arguments in enumerate(arguments, first_rank)
        ]

        def results() -> list[Any]:
            done, waiting = {}, calls
            while waiting:
                if self.has_ended:
                    raise RunFailure("The workers are gone.")
                ready, waiting = ray.wait(waiting, timeout=WAKE_EVERY_S)
                for call in ready:
                    try:
                        done[call] = ray.get(call)
                    except RayError as error:
                        raise _call_failure(first_rank + calls.index(call), error) from None
            return [done[call] for call in calls]

        return results

    def cause_of_death(self, rank: int) -> str:
        try:
            ray.get(self.actors[rank].node_id.remote(), timeout=DEATH_NOTICE_S)
        except GetTimeoutError:
            pass
        except RayError as error:
            notes = (
                f"A node's watcher died too, which ends the workers there. {cause}" for cause in self.lost_watchers[:1]
            )
            return "\n".join([_summarize_ray_error(error), *notes])
        return ""


def _summarize_ray_error(error: RayError) -> str:
    """Returns Ray's error message without its ids, its tables and its list of every possible cause."""
    text = str(error).rpartition("Worker exit type: ")[2]
    return "Ray says: " + re.split("Some common causes|There are some potential|Object store memory", text)[0].strip()


def _call_failure(rank: int, error: RayError) -> Exception:
    """Converts Ray's error for one rank's call into the exception that the driver raises."""
    if not isinstance(error, RayTaskError):
        return CallFailure(rank, _summarize_ray_error(error), is_death=True)
    return error.cause if isinstance(error.cause, ConfigError | CallFailure) else CallFailure(rank, str(error))


class RayExecutor:
    """An executor that runs each worker process as a Ray actor, placed through placement groups."""

    def __init__(self, env_vars: dict[str, str]) -> None:
        self.env_vars = env_vars
        self._start_session()

    def _start_session(self) -> None:
        self.session_id = leftovers.new_session_id()
        self._gpus_taken = 0
        self._kind = "cpu"
        self._actor_ranks: list[Any] = []
        self._pools: list[RayPool] = []
        self._placement_groups: list[PlacementGroup] = []
        self._locations: queue.SimpleQueue[Any] = queue.SimpleQueue()  # Pending calls for the workers' node ids.
        self._watchers: dict[str, Any] = {}  # The keys are node ids.
        # Why each lost watcher died. When memory is short, Ray kills its newest actors first.
        self._lost_watchers: list[str] = []

    def devices_by_node(self, kind: str) -> list[int]:
        return [int(node["Resources"].get(HARDWARE[kind].label, 0)) for node in ray.nodes() if node["Alive"]]

    def model_pools(self, kind: str, shapes: dict[str, PoolShape], defaults: dict[str, str]) -> dict[str, Pool]:
        resource = HARDWARE[kind].label
        # Ray would give each rank one thread; the ranks have their nodes' cores to themselves.
        cores = [count for count in self.devices_by_node("cpu") if count] or [1]
        ranks_per_node = math.ceil(sum(shape.ranks for shape in shapes.values()) / len(cores))
        threads = max(1, min(cores) // max(ranks_per_node, *(shape.per_node for shape in shapes.values())))
        variables = {
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),
            **worker_environment(kind, defaults),
        }
        # Ray takes GPUs by a keyword of their own, and a rank reserves no core: on CPU, ranks may outnumber them.
        device_request = {"num_gpus": int(kind == "cuda"), "resources": {resource: 1} if kind == "npu" else {}}
        actor = _actor(runtime_env={"env_vars": variables | self.env_vars}, **device_request)(DeviceWorkerProcess)
        pools: dict[str, RayPool] = {}
        for role, shape in sorted(shapes.items(), key=lambda item: -item[1].per_node):
            group = self._reserve(shape, {resource: PLACEHOLDER_CORES if kind == "cpu" else shape.per_node})
            strategies = (
                PlacementGroupSchedulingStrategy(group, rank // shape.per_node) for rank in range(shape.ranks)
            )
            pools[role] = self._register_pool(
                [
                    actor.options(scheduling_strategy=strategy).remote(rank, resource)
                    for rank, strategy in enumerate(strategies)
                ]
            )
            self._gpus_taken += shape.ranks * (kind == "cuda")
        self._kind, self._actor_ranks = kind, pools["actor"].actors
        return dict(pools)

    def reward_pool(self, count: int, gpus_each: float, shares_devices: bool, name: str = "reward") -> Pool:
        free = sum(self.devices_by_node("cuda")) - self._gpus_taken
        if count * gpus_each > free:
            raise ConfigError(
                f"{count} reward workers need {count * gpus_each:g} GPUs, and the model leaves {free:g}. "
                "Lower reward.num_gpus or reward.num_workers."
            )
        # Reward workers reserve no core: they mostly wait, and must also fit beside the model on a laptop.
        actor = _actor(num_gpus=gpus_each)(RayWorkerProcess)
        if shares_devices and self._kind != "cpu":
            return self._register_pool(
                [actor.options(**self._colocated_options(rank)).remote(rank) for rank in range(count)]
            )
        if not gpus_each:
            without_gpus = actor.options(runtime_env={"env_vars": {} if shares_devices else NO_DEVICES})
            return self._register_pool([without_gpus.remote(rank) for rank in range(count)])
        group = self._wait_for_placement(placement_group([{"GPU": gpus_each}] * count), f"{count} x {gpus_each:g} GPUs")
        strategies = (PlacementGroupSchedulingStrategy(group, rank) for rank in range(count))
        return self._register_pool(
            [actor.options(scheduling_strategy=strategy).remote(rank) for rank, strategy in enumerate(strategies)]
        )

    def share(self, value: T) -> RayObjectRef[T]:
        return RayObjectRef(ray.put(value))

    def on_nodes(self, function: Callable[..., T], timeout_s: float, *arguments: Any) -> list[T]:
        self._start_watchers()
        calls = [watcher.call.remote(function, arguments) for watcher in self._watchers.values()]
        answers = []
        for call in ray.wait(calls, num_returns=len(calls), timeout=timeout_s)[0] if calls else ():
            try:
                answers.append(ray.get(call))
            except RayError as error:
                self._lost_watchers.append(_summarize_ray_error(error))
        return answers

    def end_workers(self) -> None:
        """Kills all workers, through Ray first and then by signal. Ray would report a signal alone as a crash."""
        for pool in self._pools:
            pool.has_ended = True
            for actor in pool.actors:
                ray.kill(actor)
        self.on_nodes(node_probe.end, END_TIMEOUT_S, KILL_GRACE_S)

    def release(self) -> None:
        for watcher in self._watchers.values():
            ray.kill(watcher)
        for group in self._placement_groups:
            remove_placement_group(group)
        if self._pools:
            # Threads that wait for a pool need time to return from Ray, which may shut down next.
            time.sleep(2 * WAKE_EVERY_S)
        self._start_session()

    def _register_pool(self, actors: list[Any]) -> RayPool:
        self._pools.append(RayPool(actors, self._lost_watchers))
        for actor in actors:
            self._locations.put(actor.node_id.remote())
        return self._pools[-1]

    def _colocated_options(self, rank: int) -> dict[str, Any]:
        """Returns Ray's options for a worker that sees one of the actor's devices without reserving it."""
        node_id, device = ray.get(self._actor_ranks[rank % len(self._actor_ranks)].place.remote())
        variables = NO_DEVICES | {HARDWARE[self._kind].visible_variable: device}
        strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
        return {"scheduling_strategy": strategy, "runtime_env": {"env_vars": variables}}

    def _start_watchers(self) -> None:
        """Starts a `NodeWatcher` on each node where a worker has come up and none runs yet."""
        for _ in range(self._locations.qsize()):
            call = self._locations.get()
            if not ray.wait([call], timeout=0)[0]:
                self._locations.put(call)
                continue
            with contextlib.suppress(RayError):  # The next call to that worker reports its failure.
                if (node_id := ray.get(call)) not in self._watchers:
                    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
                    watcher = _actor(scheduling_strategy=strategy)(NodeWatcher)
                    self._watchers[node_id] = watcher.remote(self.session_id)

    def _reserve(self, shape: PoolShape, per_node: dict[str, float]) -> PlacementGroup:
        group = placement_group([per_node] * shape.nodes, strategy="STRICT_SPREAD")
        return self._wait_for_placement(group, f"{per_node} on each of {shape.nodes} nodes")

    def _wait_for_placement(self, group: PlacementGroup, wanted: str) -> PlacementGroup:
        self._placement_groups.append(group)
        if not group.wait(PLACEMENT_TIMEOUT_S):
            free = {name: ray.available_resources().get(name, 0) for name in group.bundle_specs[0]}
            raise ConfigError(
                f"The Ray cluster did not free {wanted} within {PLACEMENT_TIMEOUT_S} s; it has {free} free in all. "
                "Wait for its other jobs, or join another cluster."
            )
        return group


@contextlib.contextmanager
def ray_executor(config: RayInitConfig) -> Iterator[RayExecutor]:
    """Starts or joins a Ray cluster, and yields an executor on it.

    Leaving the context ends this job's workers, and the cluster too if it was started here.
    """
    try:
        RuntimeEnv(**_runtime_env(config))
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"Ray refuses ray_kwargs.ray_init.runtime_env: {error} Correct or remove that part."
        ) from None
    if unknown := config.runtime_env.keys() - RuntimeEnv.known_fields:  # Ray would take it for a plugin's, and go on.
        name = min(unknown)
        raise ConfigError(f"Ray's runtime_env has no field {name}.{suggest(name, RuntimeEnv.known_fields)}")
    with contextlib.ExitStack() as stack:
        on_sigterm = signal.getsignal(signal.SIGTERM)
        if starts_local_cluster(config.address):
            home = stack.enter_context(bootstrap_home())
            guards = stack.enter_context(contextlib.ExitStack())
            stack.callback(ray.shutdown)
            _start_cluster(config, home)
            guard_raylet(guards)
        else:
            stack.callback(ray.shutdown)
            _join_cluster(config)
        if signal.getsignal(signal.SIGTERM) is not on_sigterm:  # Ray's handler would exit at once.
            signal.signal(signal.SIGTERM, on_sigterm)
        yield RayExecutor(config.env_vars)


def _runtime_env(config: RayInitConfig, **variables: str) -> dict[str, Any]:
    settings = dict(config.runtime_env)
    if own_packages.are_shadowed():
        settings[_SETUP_HOOK] = own_packages.ray_setup_hook(settings.get(_SETUP_HOOK))
    return {**settings, "env_vars": variables | config.env_vars}


def _start_cluster(config: RayInitConfig, ray_home: Path) -> None:
    if ray_constants.ENABLE_RAY_CLUSTER:
        raise ConfigError(
            "Ray was imported before LookOnce could confine it to loopback. "
            "Set RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 in the environment, or import Ray later."
        )
    home = str(Path.home())
    # Packages installed with `pip --user` are found through HOME too.
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ["HOME"] = str(ray_home)
    try:
        with children_in_own_groups():
            ray.init(
                address="local",
                include_dashboard=False,
                num_cpus=config.num_cpus,
                object_store_memory=config.object_store_memory,
                runtime_env=_runtime_env(config, HOME=home),
                logging_level=logging.WARNING,
            )
    except ValueError as error:
        if not config.object_store_memory:
            raise
        raise ConfigError(f"Ray refuses ray_kwargs.ray_init.object_store_memory: {error}") from None
    finally:
        os.environ["HOME"] = home


def _join_cluster(config: RayInitConfig) -> None:
    if config.num_cpus is not None:
        raise ConfigError("A running cluster has its own cores. Remove ray_kwargs.ray_init.num_cpus, or the address.")
    if config.object_store_memory is not None:
        raise ConfigError(
            "A running cluster has its own object store. Remove ray_kwargs.ray_init.object_store_memory, and give "
            "`ray start` the option --object-store-memory."
        )
    try:
        ray.init(address=config.address, runtime_env=_runtime_env(config), logging_level=logging.WARNING)
    except (ConnectionError, ValueError, RayError) as error:
        raise ConfigError(
            f"Cannot join the Ray cluster at {config.address}: {error} "
            "Correct ray_kwargs.ray_init.address, or set it to null to start a cluster here."
        ) from None
