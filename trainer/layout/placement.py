"""Decides which roles get resource pools of their own, and checks that the hardware has room for the pools."""

import logging
import math

from conf.distillation_schema import TEACHER
from conf.errors import ResourceUnavailable, UnsupportedEnvironment
from conf.frozen import with_values
from conf.layout_schema import PoolConfig
from conf.schema import Config
from workers.cluster.group import PoolShape, WorkerLauncher
from workers.cluster.loopback import starts_local_cluster
from workers.device import HARDWARE, count_devices, gpu_problem

log = logging.getLogger(__name__)

POOL_KEYS = {
    "actor": "trainer",
    "rollout": "actor_rollout_ref.rollout",
    "ref": "actor_rollout_ref.ref",
    "critic": "critic",
    TEACHER: "distillation",
    "reward_model": "reward.reward_model",
}


def pool_shapes(config: Config) -> dict[str, PoolShape]:
    """Returns the nodes and ranks per node of the actor's pool, and of each role that is not colocated with it."""
    trainer, roles = config.trainer, config.actor_rollout_ref
    pools: dict[str, PoolConfig] = {"actor": PoolConfig(trainer.nnodes)}
    if not roles.hybrid_engine:
        pools["rollout"] = PoolConfig(roles.rollout.nnodes or 1, roles.rollout.n_gpus_per_node)
    if config.needs_reference and roles.ref.nnodes:
        pools["ref"] = roles.ref
    if config.needs_critic and config.critic.nnodes:
        pools["critic"] = config.critic
    if config.distills and config.distillation.nnodes:
        pools[TEACHER] = config.distillation
    if (reward_model := config.reward.reward_model).enable and reward_model.enable_resource_pool:
        pools["reward_model"] = PoolConfig(reward_model.nnodes or 1, reward_model.n_gpus_per_node)
    return {
        role: PoolShape(pool.nnodes, pool.n_gpus_per_node or trainer.n_gpus_per_node or 1)
        for role, pool in pools.items()
    }


def runs_on_driver_packages(config: Config) -> bool:
    """Returns whether the workers use the driver's Python packages. If not, each worker checks its own."""
    ray_init = config.ray_kwargs.ray_init
    return config.trainer.executor == "inline" or (starts_local_cluster(ray_init.address) and not ray_init.runtime_env)


def with_ranks_per_node(config: Config, ranks: int) -> Config:
    """Returns the config with `trainer.n_gpus_per_node` set, unless the user has set it."""
    return config if config.trainer.n_gpus_per_node else with_values(config, {"trainer.n_gpus_per_node": ranks})


def fit_to_local_hardware(config: Config) -> Config:
    """Fits the config to this machine, unless the job joins a cluster, whose hardware is not known yet."""
    trainer = config.trainer
    if trainer.device == "cpu" or trainer.executor == "inline":
        config = with_ranks_per_node(config, 1)
    if trainer.executor == "inline" or starts_local_cluster(config.ray_kwargs.ray_init.address):
        if trainer.device == "cuda" and (problem := gpu_problem()):
            raise UnsupportedEnvironment(f"{problem} To train on the CPU all the same, set device=cpu.")
        return fit_to_hardware(config, [count_devices(trainer.device)], "This machine")
    return config


def fit_to_cluster(config: Config, executor: WorkerLauncher) -> Config:
    """Fits the config to the cluster that the executor has started or joined."""
    config = fit_to_hardware(config, executor.devices_by_node(config.trainer.device), "The cluster")
    is_joined = not starts_local_cluster(config.ray_kwargs.ray_init.address)
    for kind, choice in (("cuda", "gpu"), ("npu", "npu")):
        if config.trainer.device == "cpu" and is_joined and any(executor.devices_by_node(kind)):
            log.warning("Training on CPU, though the cluster has accelerators. To use them, set device=%s.", choice)
    return config


def fit_to_hardware(config: Config, devices_by_node: list[int], place: str) -> Config:
    """Returns the config with `trainer.n_gpus_per_node` filled in, and refuses pools that could never be placed."""
    trainer, label = config.trainer, HARDWARE[config.trainer.device].label
    nodes = sorted(filter(None, devices_by_node), reverse=True)
    if not nodes:
        others = [hardware.label for kind, hardware in HARDWARE.items() if count_devices(kind)]
        raise ResourceUnavailable(
            f"{place} has no {label}; the driver finds only {' and '.join(others)}. Use device=cpu, or other hardware."
        )
    # On CPU, ranks may outnumber the cores.
    room = [math.inf if trainer.device == "cpu" else count for count in nodes]
    if trainer.n_gpus_per_node is None:
        for_models = sum(nodes) - config.reward.num_workers * config.reward.num_gpus
        for count in range(nodes[0], 0, -1):
            config = with_values(config, {"trainer.n_gpus_per_node": count})
            shapes = pool_shapes(config)
            if _fits(shapes, room) and sum(shape.ranks for shape in shapes.values()) <= for_models:
                break
    if trainer.device == "npu" and not _fits(pool_shapes(config), room):
        config = _with_nodes_of_16(config, room)
    if not _fits(shapes := pool_shapes(config), room):
        wanted = ", ".join(f"{shape.nodes} x {shape.per_node} for the {role}" for role, shape in shapes.items())
        found = "1 node" if len(nodes) == 1 else f"{len(nodes)} nodes"
        if trainer.device != "cpu":
            found += f" with {', '.join(map(str, nodes))} {label}"
        keys = ", ".join(f"{POOL_KEYS[role]}.{name}" for role in shapes for name in ("nnodes", "n_gpus_per_node"))
        fix = f"Lower one of {keys}, or set ray_kwargs.ray_init.address to a larger cluster."
        if max(shape.nodes for shape in shapes.values()) > len(nodes):
            fix += (
                " To join nodes, give them one token and RAY_AUTH_MODE=token as docs/multi-node.md says; run "
                "`ray start --head --port=6379 --disable-usage-stats` on one and `ray start --address=HEAD_IP:6379` on "
                "each other; and add ray_kwargs.ray_init.address=HEAD_IP:6379."
            )
        raise ResourceUnavailable(f"The job needs, in nodes x {label} ranks, {wanted}. {place} has {found}. {fix}")
    return config


def _with_nodes_of_16(config: Config, room: list[float]) -> Config:
    """Regroups nodes of 8 NPUs into half as many of 16, if that fits. An Atlas A3 node has 16."""
    trainer, nodes = config.trainer, config.trainer.nnodes // 2
    if trainer.n_gpus_per_node != 8 or trainer.nnodes % 2 or len(pool_shapes(config)) > 1:
        return config
    if not _fits({"actor": PoolShape(nodes, 16)}, room):
        return config
    log.warning("The nodes have 16 NPUs, so the job runs with trainer.nnodes=%d n_gpus_per_node=16.", nodes)
    return with_values(config, {"trainer.nnodes": nodes, "trainer.n_gpus_per_node": 16})


def _fits(shapes: dict[str, PoolShape], room: list[float]) -> bool:
    """Returns whether the pools fit in the nodes' free devices, placing the widest first on the emptiest nodes."""
    for shape in sorted(shapes.values(), key=lambda shape: -shape.per_node):
        room = sorted(room, reverse=True)
        if shape.nodes > len(room) or room[shape.nodes - 1] < shape.per_node:
            return False
        room[: shape.nodes] = [free - shape.per_node for free in room[: shape.nodes]]
    return True
