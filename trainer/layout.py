"""How each role's model is spread over its ranks, and whether their number and the model allow that."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from conf.errors import Refusal
from conf.layout_schema import FSDPConfig
from conf.megatron_schema import MegatronConfig
from conf.schema import ActorConfig, Config, CriticConfig, LoraConfig, ModelConfig, RefConfig
from trainer.megatron_layout import layout_problems, megatron_spec
from trainer.placement import pool_shapes, runs_on_driver_packages
from workers.cluster.group import PoolShape
from workers.device import Device
from workers.models.outline import ModelOutline
from workers.models.routing import FREE
from workers.rank import ModelSpec
from workers.training.megatron.spec import check_installed

log = logging.getLogger(__name__)

_KEYS = {"actor": "actor_rollout_ref.actor", "ref": "actor_rollout_ref.ref", "critic": "critic"}
_FSDP_KEYS = {role: f"{key}.{'fsdp' if role == 'critic' else 'fsdp_config'}" for role, key in _KEYS.items()}


def model_specs(config: Config) -> dict[str, ModelSpec]:
    """Under LoRA, a colocated reference has the actor's own."""
    roles, actor = config.actor_rollout_ref, config.actor_rollout_ref.actor

    def dtype_of(role: ActorConfig | RefConfig | CriticConfig, fsdp: FSDPConfig) -> str | None:
        return role.megatron.dtype or fsdp.mixed_precision.param_dtype

    def spec(model: ModelConfig, role: ActorConfig | RefConfig | CriticConfig, fsdp: FSDPConfig) -> ModelSpec:
        device = Device.of_kind(config.trainer.device, dtype_of(role, fsdp) or dtype_of(actor, actor.fsdp_config))
        sequence_size = fsdp.ulysses_sequence_parallel_size or actor.fsdp_config.ulysses_sequence_parallel_size or 1
        megatron = None
        if (role.strategy or actor.strategy) == "megatron":
            megatron = megatron_spec(role.megatron, actor.megatron)
            sequence_size = megatron.sizes.context
        return ModelSpec(model, fsdp, device, sequence_size, config.trainer.seed, role is config.critic, megatron)

    specs = {"actor": spec(roles.model, actor, actor.fsdp_config)}
    if config.needs_reference:
        base = replace(roles.model, **vars(LoraConfig()))
        specs["ref"] = specs["actor"] if config.reference_is_actor else spec(base, roles.ref, roles.ref.fsdp_config)
    if config.needs_critic:
        specs["critic"] = spec(config.critic_model, config.critic, config.critic.fsdp)
    return specs


def check_strategies(config: Config, models: dict[str, ModelOutline]) -> None:
    """What does not depend on the number of ranks."""
    roles, actor = config.actor_rollout_ref, models["actor"].source.checkpoint
    sections: dict[str, Any] = {"actor": roles.actor, "ref": roles.ref, "critic": config.critic}
    for role, spec in model_specs(config).items():
        checkpoint, own = models.get(role, models["actor"]).source.checkpoint, sections[role]
        if not spec.megatron:
            has_overrides = role != "ref" and own.optim.override_optimizer_config
            if replace(own.megatron, dtype=None) != MegatronConfig() or has_overrides:
                log.warning("The %s uses FSDP2, so its Megatron keys have no effect.", role)
            continue
        if spec.config.uses_lora or not checkpoint.family.has_megatron_form:
            what = "LoRA" if spec.config.uses_lora else checkpoint.config.model_type
            raise Refusal(f"{what} does not train with Megatron. Set {_KEYS[role]}.strategy=fsdp2.")
        if replace(spec.fsdp, mixed_precision=FSDPConfig().mixed_precision) != FSDPConfig():
            log.warning("The %s uses Megatron, so %s has no effect.", role, _FSDP_KEYS[role])
        if runs_on_driver_packages(config):
            check_installed(config.trainer.device)
    if config.replay_mode != "disabled" and not 0 < getattr(actor.config.text_config, "num_experts", 0) <= FREE:
        raise Refusal(f"Routing replay needs a model with 1 to {FREE} experts, which {actor.path} is not. Turn it off.")


def check_parallel_sizes(config: Config, models: dict[str, ModelOutline]) -> None:
    if config.trainer.n_gpus_per_node is None:
        return
    shapes, specs, problems = pool_shapes(config), model_specs(config), []
    colocated = {
        role: own.megatron.sizes for role, own in specs.items() if own.megatron and role not in {*shapes} - {"actor"}
    }
    if len(set(colocated.values())) > 1:
        problems.append(
            f"Roles in the same processes share Megatron's groups, and the {' and the '.join(colocated)} differ in "
            "their sizes. Make them the same, or give one a pool of its own with its `nnodes`."
        )
    for role, spec in specs.items():
        if role == "ref" and config.reference_is_actor:
            continue
        ranks, checkpoint = shapes.get(role, shapes["actor"]).ranks, models.get(role, models["actor"]).source.checkpoint
        if spec.megatron:
            problems += layout_problems(spec.megatron, checkpoint, ranks, f"{_KEYS[role]}.megatron")
        else:
            problems += _fsdp_problems(spec, checkpoint.config.text_config.num_attention_heads, ranks, role)
    if config.actor_rollout_ref.rollout.name != "native":
        problems += _engine_problems(config, models["actor"], shapes.get("rollout", shapes["actor"]))
    if problems:
        raise Refusal("\n".join(problems))


def _fsdp_problems(spec: ModelSpec, heads: int, ranks: int, role: str) -> Iterator[str]:
    key = _FSDP_KEYS[role]
    if ranks % spec.shard_size(ranks):
        yield (
            f"{key}.fsdp_size={spec.fsdp.fsdp_size} does not divide the {role}'s {ranks} ranks. "
            f"Make it one of {_divisors(ranks)}."
        )
    if (common := math.gcd(ranks, heads)) % spec.sequence_size:
        yield (
            f"A sequence size of {spec.sequence_size} must divide the {role}'s {ranks} ranks and its {heads} "
            f"attention heads. Make {key}.ulysses_sequence_parallel_size one of {_divisors(common)}."
        )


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
