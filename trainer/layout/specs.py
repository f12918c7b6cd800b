"""Derives each role's model spec and micro-batch limits from the config, and checks its training strategy."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from conf.actor_schema import ActorConfig
from conf.distillation_schema import TEACHER
from conf.layout_schema import FSDPConfig, LogProbConfig
from conf.megatron_schema import MegatronConfig
from conf.model_schema import LoraConfig, ModelConfig
from conf.schema import Config, CriticConfig, RefConfig
from trainer.layout.placement import runs_on_driver_packages
from workers.device import Device
from workers.models.loading.meta_model import MetaModel
from workers.models.routing import can_be_replayed, max_experts
from workers.specs.megatron import MegatronSpec, Sizes, check_installed, unsupported_settings
from workers.specs.model import ModelSpec
from workers.training.megatron.overrides import override_problems
from workers.training.micro_batches import MicroBatchLimit

log = logging.getLogger(__name__)

ROLE_KEYS = {"actor": "actor_rollout_ref.actor", "ref": "actor_rollout_ref.ref", "critic": "critic"}
ROLE_KEYS |= {"reward_model": "reward.reward_model", TEACHER: "distillation"}
FSDP_KEYS = {role: f"{key}.{'fsdp' if role == 'critic' else 'fsdp_config'}" for role, key in ROLE_KEYS.items()}
# The key of each pass's token budget. "old" is the actor's pass for the old log-probs.
TOKEN_KEYS = {
    "actor": "actor_rollout_ref.actor.ppo_max_token_len_per_gpu",
    "old": "actor_rollout_ref.rollout.log_prob_max_token_len_per_gpu",
    "ref": "actor_rollout_ref.ref.log_prob_max_token_len_per_gpu",
    "critic": "critic.ppo_max_token_len_per_gpu",
    "reward_model": "reward.reward_model.forward_max_token_len_per_gpu",
    TEACHER: "distillation.log_prob_max_token_len_per_gpu",
}
USUAL_TOKENS, _FEWEST_TOKENS = 8192, 4096
SIZE_KEYS = {
    "tensor": "tensor_model_parallel_size",
    "pipeline": "pipeline_model_parallel_size",
    "context": "context_parallel_size",
    "expert": "expert_model_parallel_size",
    "expert_tensor": "expert_tensor_parallel_size",
}


def sections(config: Config) -> dict[str, Any]:
    """Returns each role's section of the config."""
    roles = config.actor_rollout_ref
    frozen = {"ref": roles.ref, "reward_model": config.reward.reward_model, TEACHER: config.distillation}
    return {"actor": roles.actor, "critic": config.critic, **frozen}


def _megatron_spec(role: MegatronConfig, actor: MegatronConfig) -> MegatronSpec:
    """Returns a role's Megatron spec, in which unset sizes and overrides follow the actor's."""
    sizes = Sizes(**{size: getattr(role, key) or getattr(actor, key) or 1 for size, key in SIZE_KEYS.items()})
    return MegatronSpec(role, sizes, actor.override_transformer_config | role.override_transformer_config)


def allows_compile(config: Config, fsdp: FSDPConfig) -> bool:
    """Returns whether a role may use compiled kernels. They are tuned by timing, so no deterministic job does."""
    roles, critic = config.actor_rollout_ref, config.critic
    backends = [roles.actor.fsdp_config, roles.ref.fsdp_config, critic.fsdp, config.reward.reward_model.fsdp_config]
    backends.append(config.distillation.fsdp_config)
    megatron = [roles.actor.megatron, roles.ref.megatron, critic.megatron]
    return fsdp.use_torch_compile and not any(own.full_determinism for group in (backends, megatron) for own in group)


def model_specs(config: Config) -> dict[str, ModelSpec]:
    """Returns the spec of each role that the job needs. Under LoRA, a colocated reference has the actor's spec."""
    roles, actor = config.actor_rollout_ref, config.actor_rollout_ref.actor

    def dtype_of(role: ActorConfig | RefConfig | CriticConfig, fsdp: FSDPConfig) -> str | None:
        return role.megatron.dtype or fsdp.mixed_precision.param_dtype

    def spec(model: ModelConfig, role: ActorConfig | RefConfig | CriticConfig, fsdp: FSDPConfig) -> ModelSpec:
        dtype = dtype_of(role, fsdp) or dtype_of(actor, actor.fsdp_config)
        device = Device.of_kind(config.trainer.device, dtype, allows_compile(config, fsdp))
        sequence_size = fsdp.ulysses_sequence_parallel_size or actor.fsdp_config.ulysses_sequence_parallel_size or 1
        megatron = None
        if (role.strategy or actor.strategy) == "megatron":
            megatron = _megatron_spec(role.megatron, actor.megatron)
            sequence_size = megatron.sizes.context
        return ModelSpec(model, fsdp, device, sequence_size, config.trainer.seed, role is config.critic, megatron)

    specs = {"actor": spec(roles.model, actor, actor.fsdp_config)}
    if config.needs_reference:
        base = roles.model if roles.ref.include_adapter else replace(roles.model, **vars(LoraConfig()))
        specs["ref"] = specs["actor"] if config.reference_is_actor else spec(base, roles.ref, roles.ref.fsdp_config)
    if config.needs_critic:
        specs["critic"] = spec(config.critic_model, config.critic, config.critic.fsdp)
    return specs


def plans_memory(config: Config) -> bool:
    """Returns whether the plan may fill a device. A CPU's memory is shared, unless the config gives a rank's part."""
    return config.trainer.device != "cpu" or bool(config.trainer.device_memory_gb)


def micro_batch_limits(config: Config) -> dict[str, MicroBatchLimit]:
    """Returns each role's limits, and under "old" those of the actor's pass for the old log-probs.

    A limit that is null in the config follows that of the actor's update. If that is null too, the plan's choice
    belongs in the config first; without it the limit is the least that the plan would choose.
    """
    roles, actor, critic = config.actor_rollout_ref, config.actor_rollout_ref.actor, config.critic
    scalar = config.reward.reward_model

    def limit(responses: int | None, tokens: int | None, by_tokens: bool | None) -> MicroBatchLimit:
        by_tokens = actor.use_dynamic_bsz if by_tokens is None else by_tokens
        responses = None if by_tokens else responses or actor.ppo_micro_batch_size_per_gpu
        tokens = tokens or actor.ppo_max_token_len_per_gpu
        fewest = USUAL_TOKENS if config.trainer.device == "cpu" else _FEWEST_TOKENS
        return MicroBatchLimit(responses, tokens or fewest, is_left_to_plan=not (responses or tokens))

    def log_prob_limit(section: LogProbConfig) -> MicroBatchLimit:
        sizes = (section.log_prob_micro_batch_size_per_gpu, section.log_prob_max_token_len_per_gpu)
        return limit(*sizes, section.log_prob_use_dynamic_bsz)

    return {
        "actor": limit(None, None, None),
        "old": log_prob_limit(roles.rollout),
        "ref": log_prob_limit(roles.ref),
        TEACHER: log_prob_limit(config.distillation),
        "critic": limit(critic.ppo_micro_batch_size_per_gpu, critic.ppo_max_token_len_per_gpu, critic.use_dynamic_bsz),
        "reward_model": limit(
            scalar.micro_batch_size_per_gpu, scalar.forward_max_token_len_per_gpu, scalar.use_dynamic_bsz
        ),
    }


def strategy_problems(config: Config, models: dict[str, MetaModel]) -> Iterator[str]:
    """Yields a message for each problem with a role's strategy that does not depend on the number of ranks."""
    for role, spec in model_specs(config).items():
        model, section = models.get(role, models["actor"]), sections(config)[role]
        pretrained = model.builder.pretrained
        if role == "ref" and config.reference_is_actor:
            continue
        if not spec.megatron:
            has_overrides = role != "ref" and section.optim.override_optimizer_config
            if replace(section.megatron, dtype=None) != MegatronConfig() or has_overrides:
                log.warning("The %s uses FSDP2, so its Megatron keys have no effect.", role)
            continue
        if not pretrained.family.has_megatron_form:
            yield f"{pretrained.family.name} does not train with Megatron. Set {ROLE_KEYS[role]}.strategy=fsdp2."
        elif settings := " and ".join(unsupported_settings(pretrained.family, model.shapes)):
            yield f"A model with {settings} does not train with Megatron. Set {ROLE_KEYS[role]}.strategy=fsdp2."
        if replace(spec.fsdp, mixed_precision=FSDPConfig().mixed_precision, use_torch_compile=True) != FSDPConfig():
            log.warning("The %s uses Megatron, so %s has no effect.", role, FSDP_KEYS[role])
        if spec.megatron.sizes.expert_tensor > 1 and not pretrained.family.decoder.experts:
            log.warning("The %s has no experts, so %s has no effect.", role, SIZE_KEYS["expert_tensor"])
        optimizer = {} if role == "ref" else section.optim.override_optimizer_config
        yield from (f"In {ROLE_KEYS[role]}, {problem}" for problem in override_problems(spec.megatron, optimizer))
    if config.replay_mode != "disabled":
        yield from _replay_problems(models["actor"])


def _replay_problems(actor: MetaModel) -> Iterator[str]:
    path, family = actor.builder.pretrained.path, actor.builder.pretrained.family
    experts, routers = family.decoder.experts, list(family.routers(actor.model).values())
    most = max_experts(experts.per_token if experts else 2)
    if not (routers and experts and experts.count <= most):
        yield f"Routing replay needs a model with 1 to {most} experts, which {path} is not. Turn it off."
    elif not can_be_replayed(routers[0], family.decoder.hidden_size):
        yield f"Routing replay weighs experts by a softmax, and the routers of {path} do not. Turn it off."


def check_megatron_installed(config: Config) -> None:
    """Raises an error if a role needs Megatron and it is missing, where the workers use the driver's packages."""
    if any(spec.megatron for spec in model_specs(config).values()) and runs_on_driver_packages(config):
        check_installed(config.trainer.device)
