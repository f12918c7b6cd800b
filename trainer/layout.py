"""Which role runs on which ranks, and whether the hardware and the model allow that."""

import logging
import math
from dataclasses import replace

from conf.errors import Refusal
from conf.layout_schema import FSDPConfig, PoolConfig
from conf.schema import Config, LoraConfig, ModelConfig
from workers.cluster.group import Executor, PoolShape
from workers.cluster.loopback import is_own_cluster
from workers.device import HARDWARE, Device, count_devices
from workers.models.outline import ModelOutline
from workers.rank import ModelSpec

log = logging.getLogger(__name__)

_KEYS = {"actor": "trainer", "rollout": "actor_rollout_ref.rollout", "ref": "actor_rollout_ref.ref", "critic": "critic"}
_FSDP_KEYS = {
    "actor": "actor_rollout_ref.actor.fsdp_config",
    "ref": "actor_rollout_ref.ref.fsdp_config",
    "critic": "critic.fsdp",
}


def pool_shapes(config: Config) -> dict[str, PoolShape]:
    """Of the actor, and of each role that has a pool of its own."""
    trainer, roles = config.trainer, config.actor_rollout_ref
    own: dict[str, PoolConfig] = {"actor": PoolConfig(trainer.nnodes)}
    if not roles.hybrid_engine:
        own["rollout"] = PoolConfig(roles.rollout.nnodes or 1, roles.rollout.n_gpus_per_node)
    if config.needs_reference and roles.ref.nnodes:
        own["ref"] = roles.ref
    if config.needs_critic and config.critic.nnodes:
        own["critic"] = config.critic
    return {
        role: PoolShape(pool.nnodes, pool.n_gpus_per_node or trainer.n_gpus_per_node or 1) for role, pool in own.items()
    }


def model_specs(config: Config) -> dict[str, ModelSpec]:
    """Under LoRA, a colocated reference has the actor's own."""
    roles = config.actor_rollout_ref
    actor = roles.actor.fsdp_config

    def spec(model: ModelConfig, fsdp: FSDPConfig, is_critic: bool = False) -> ModelSpec:
        dtype = fsdp.mixed_precision.param_dtype or actor.mixed_precision.param_dtype
        sequence_size = fsdp.ulysses_sequence_parallel_size or actor.ulysses_sequence_parallel_size or 1
        device = Device.of_kind(config.trainer.device, dtype)
        return ModelSpec(model, fsdp, device, sequence_size, config.trainer.seed, is_critic)

    specs = {"actor": spec(roles.model, actor)}
    if config.needs_reference:
        base = replace(roles.model, **vars(LoraConfig()))
        is_shared = roles.model.uses_lora and not roles.ref.nnodes
        specs["ref"] = specs["actor"] if is_shared else spec(base, roles.ref.fsdp_config)
    if config.needs_critic:
        specs["critic"] = spec(config.critic_model, config.critic.fsdp, is_critic=True)
    return specs


def check_local_hardware(config: Config) -> None:
    """Before anything starts. What a running cluster has is known only once it is joined."""
    trainer = config.trainer
    if trainer.device == "cpu" or trainer.executor == "inline":
        trainer.n_gpus_per_node = trainer.n_gpus_per_node or 1
    if trainer.executor == "inline" and (ranks := sum(shape.ranks for shape in pool_shapes(config).values())) > 1:
        raise Refusal(f"trainer.executor=inline has one rank, and the job needs {ranks}. Set trainer.executor=ray.")
    if trainer.executor == "inline" or is_own_cluster(config.ray_kwargs.ray_init.address):
        fit_to_hardware(config, [count_devices(trainer.device)], "This machine")


def fit_to_cluster(config: Config, executor: Executor) -> None:
    fit_to_hardware(config, executor.devices_by_node(config.trainer.device), "The cluster")
    if config.trainer.device == "cpu" and not is_own_cluster(config.ray_kwargs.ray_init.address):
        for label in (
            own.label for kind, own in HARDWARE.items() if kind != "cpu" and any(executor.devices_by_node(kind))
        ):
            log.warning(
                "Training on CPU, though the cluster has %ss. To use them, set device=%s.", label, label.lower()
            )


def fit_to_hardware(config: Config, devices_by_node: list[int], place: str) -> None:
    """Fills in `trainer.n_gpus_per_node`, and refuses pools that could never be placed."""
    trainer, label = config.trainer, HARDWARE[config.trainer.device].label
    nodes = sorted(filter(None, devices_by_node), reverse=True)
    if not nodes:
        others = [hardware.label for kind, hardware in HARDWARE.items() if count_devices(kind)]
        raise Refusal(
            f"{place} has no {label}; the driver finds only {' and '.join(others)}. Use device=cpu, or other hardware."
        )

    def fits() -> bool:
        # On CPU, ranks may outnumber the cores.
        free = [math.inf if trainer.device == "cpu" else count for count in nodes]
        for shape in sorted(pool_shapes(config).values(), key=lambda shape: -shape.per_node):
            free.sort(reverse=True)
            if shape.nodes > len(free) or free[shape.nodes - 1] < shape.per_node:
                return False
            free[: shape.nodes] = [count - shape.per_node for count in free[: shape.nodes]]
        return True

    if trainer.n_gpus_per_node is None:
        for_rewards = config.reward.num_workers * config.reward.num_gpus
        for trainer.n_gpus_per_node in range(nodes[0], 0, -1):
            if fits() and sum(shape.ranks for shape in pool_shapes(config).values()) + for_rewards <= sum(nodes):
                break
    if not fits():
        shapes = pool_shapes(config)
        wanted = ", ".join(f"{shape.nodes} x {shape.per_node} for the {role}" for role, shape in shapes.items())
        found = (
            f"{len(nodes)} node"
            + "s" * (len(nodes) > 1)
            + f" with {', '.join(map(str, nodes))} {label}" * (label != "CPU")
        )
        keys = ", ".join(f"{_KEYS[role]}.{name}" for role in shapes for name in ("nnodes", "n_gpus_per_node"))
        raise Refusal(
            f"The job needs, in nodes x {label} ranks, {wanted}. {place} has {found}. "
            f"Lower one of {keys}, or set ray_kwargs.ray_init.address to a larger cluster."
        )


def check_parallel_sizes(config: Config, models: dict[str, ModelOutline]) -> None:
    if config.trainer.n_gpus_per_node is None:
        return
    shapes, specs, problems = pool_shapes(config), model_specs(config), []
    for role, spec in specs.items():
        if role != "actor" and spec is specs["actor"]:
            continue
        ranks, key = shapes.get(role, shapes["actor"]).ranks, _FSDP_KEYS[role]
        heads = models.get(role, models["actor"]).source.checkpoint.config.text_config.num_attention_heads
        if ranks % spec.shard_size(ranks):
            problems.append(
                f"{key}.fsdp_size={spec.fsdp.fsdp_size} does not divide the {role}'s {ranks} ranks. "
                f"Make it one of {_divisors(ranks)}."
            )
        if (common := math.gcd(ranks, heads)) % spec.sequence_size:
            problems.append(
                f"A sequence size of {spec.sequence_size} must divide the {role}'s {ranks} ranks and its {heads} "
                f"attention heads. Make {key}.ulysses_sequence_parallel_size one of {_divisors(common)}."
            )
    if problems:
        raise Refusal("\n".join(problems))


def _divisors(number: int) -> str:
    return ", ".join(str(divisor) for divisor in range(1, number + 1) if number % divisor == 0)
