"""How each role's model is spread over its ranks, and whether their number and the model allow that."""

import math
from dataclasses import replace

from conf.errors import Refusal
from conf.layout_schema import FSDPConfig
from conf.schema import Config, LoraConfig, ModelConfig
from trainer.placement import pool_shapes
from workers.cluster.group import PoolShape
from workers.device import Device
from workers.models.outline import ModelOutline
from workers.rank import ModelSpec

_FSDP_KEYS = {
    "actor": "actor_rollout_ref.actor.fsdp_config",
    "ref": "actor_rollout_ref.ref.fsdp_config",
    "critic": "critic.fsdp",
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
        specs["ref"] = specs["actor"] if config.reference_is_actor else spec(base, roles.ref.fsdp_config)
    if config.needs_critic:
        specs["critic"] = spec(config.critic_model, config.critic.fsdp, is_critic=True)
    return specs


def check_parallel_sizes(config: Config, models: dict[str, ModelOutline]) -> None:
    if config.trainer.n_gpus_per_node is None:
        return
    shapes, specs, problems = pool_shapes(config), model_specs(config), []
    for role, spec in specs.items():
        if role == "ref" and config.reference_is_actor:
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
    if config.actor_rollout_ref.rollout.name != "native":
        problems += _engine_problems(config, models["actor"], shapes.get("rollout", shapes["actor"]))
    if problems:
        raise Refusal("\n".join(problems))


def _engine_problems(config: Config, actor: ModelOutline, pool: PoolShape) -> list[str]:
    model = actor.source.checkpoint.config.text_config
    heads, kv_heads = model.num_attention_heads, model.num_key_value_heads

    def nests(size: int, other: int) -> bool:
        return max(size, other) % min(size, other) == 0

    sizes = range(1, pool.ranks + 1)
    valid = [
        size
        for size in sizes
        if pool.ranks % size == heads % size == 0 and nests(size, kv_heads) and nests(size, pool.per_node)
    ]
    if (size := config.actor_rollout_ref.rollout.tensor_model_parallel_size) in valid:
        return []
    return [
        f"actor_rollout_ref.rollout.tensor_model_parallel_size={size} must divide the engine's {pool.ranks} ranks and "
        f"its {heads} attention heads, and divide or be a multiple of its {kv_heads} key heads and its "
        f"{pool.per_node} ranks a node. Make it one of {', '.join(map(str, valid))}."
    ]


def _divisors(number: int) -> str:
    return ", ".join(str(divisor) for divisor in range(1, number + 1) if number % divisor == 0)
