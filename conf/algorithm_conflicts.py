"""Finds settings of the estimator, the loss and the moving reference that cannot work with the rest of the job."""

from collections.abc import Iterator

from conf.algorithm_schema import COVARIANCE_LOSSES, ESTIMATORS, OVERLONG_REWARD, POLICY_LOSSES
from conf.schema import Config

_ACTOR, _ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
_LOSS = f"{_ACTOR}.policy_loss"


def estimator_conflicts(config: Config) -> Iterator[str]:
    algorithm, rollout = config.algorithm, config.actor_rollout_ref.rollout
    name = algorithm.adv_estimator.removesuffix("_vectorized")
    chosen, scale = f"algorithm.adv_estimator={algorithm.adv_estimator}", f"scale_rewards={algorithm.scale_rewards}"
    if algorithm.adv_estimator_kwargs and name in ESTIMATORS:
        yield f"algorithm.adv_estimator_kwargs is for an estimator of your own, and {name} takes none. Remove it."
    if name == "grpo_passk" and rollout.n < 2:
        yield f"{chosen} compares a group's two best responses. Set {_ROLLOUT}.n to 2 or more."
    if algorithm.scale_rewards and name in ESTIMATORS and name not in ("grpo", "rloo"):
        yield f"algorithm.{scale} applies to grpo and rloo, and not to {name}. Remove it."
    if algorithm.scale_rewards and name == "grpo" and not algorithm.norm_adv_by_std_in_grpo:
        yield f"algorithm.{scale} contradicts algorithm.norm_adv_by_std_in_grpo=false. Remove one of them."
    if algorithm.normalize_advantages and config.distills and config.distillation.advantage_coef is not None:
        yield (
            "algorithm.normalize_advantages would not cover the teacher's part of the advantages, which "
            "distillation.advantage_coef adds later. Remove one of them."
        )
    if algorithm.mask_truncated_completions and rollout.ignore_eos:
        yield (
            f"Under {_ROLLOUT}.ignore_eos every response is truncated, so algorithm.mask_truncated_completions would "
            "leave nothing to train on. Remove one of them."
        )
    if name == "gdpo":
        yield from _gdpo_conflicts(config)


def _gdpo_conflicts(config: Config) -> Iterator[str]:
    keys, weights = config.algorithm.gdpo_reward_keys or [], config.algorithm.gdpo_reward_weights
    if config.algorithm.use_kl_in_reward:
        yield (
            "gdpo reads each reward's own score, so it would not see the penalty of algorithm.use_kl_in_reward. "
            f"Set {_ACTOR}.use_kl_loss instead."
        )
    if weights and len(weights) != len(keys):
        yield (
            f"algorithm.gdpo_reward_weights has {len(weights)} values for {len(keys)} of algorithm.gdpo_reward_keys. "
            "Give one each."
        )
    if len(set(keys)) < len(keys):
        yield "algorithm.gdpo_reward_keys has a name twice. List each once."
    if keys and config.reward.reward_kwargs.overlong_buffer_cfg.enable and not {"score", OVERLONG_REWARD} & set(keys):
        yield f"gdpo would not see the overlong penalty. Add {OVERLONG_REWARD} to algorithm.gdpo_reward_keys."


def loss_conflicts(config: Config) -> Iterator[str]:
    roles, loss = config.actor_rollout_ref, config.actor_rollout_ref.actor.policy_loss
    actor, name, correction = roles.actor, loss.loss_mode, config.algorithm.rollout_correction
    if loss.loss_kwargs and name in POLICY_LOSSES:
        yield f"{_LOSS}.loss_kwargs is for a loss of your own, and {name} takes none. Remove it."
    if name == "clip_cov" and loss.clip_cov_lb >= loss.clip_cov_ub:
        yield f"{_LOSS}.clip_cov_lb={loss.clip_cov_lb} leaves no token to choose. Make it less than clip_cov_ub."
    if name == "gpg" and correction.bypass_mode and not correction.uses_reinforce:
        yield (
            f"{_LOSS}.loss_mode=gpg has no ratio, so bypass mode would correct nothing. Remove it, and set "
            "algorithm.rollout_correction.loss_type=reinforce: that is the same loss, with importance weights."
        )
    masks_off_policy = actor.off_policy_sequence_mask_delta is not None
    if (
        masks_off_policy
        and actor.off_policy_sequence_mask_source == "rollout"
        and not roles.rollout.calculate_log_probs
    ):
        yield (
            f"{_ACTOR}.off_policy_sequence_mask_source=rollout needs the engine's log-probs. "
            f"Set {_ROLLOUT}.calculate_log_probs=true."
        )
    if not config.distills:
        return
    if config.distillation.advantage_coef is not None:
        if name in COVARIANCE_LOSSES:
            yield (
                f"{_LOSS}.loss_mode={name} ranks tokens before distillation.advantage_coef adds the teacher's part of "
                "their advantages. Remove one of them."
            )
    elif not config.distillation.distillation_loss.use_task_rewards:
        chosen = {"top_entropy_quantile": actor.top_entropy_quantile < 1}
        chosen["off_policy_sequence_mask_delta"] = masks_off_policy
        for key in filter(chosen.get, chosen):
            yield f"{_ACTOR}.{key} applies to the RL loss, which use_task_rewards=false turns off. Remove it."


def reference_conflicts(config: Config) -> Iterator[str]:
    roles, key = config.actor_rollout_ref, "actor_rollout_ref.ref"
    if not (config.needs_reference and roles.ref.sync_ref_model):
        return
    if roles.model.uses_lora:
        yield f"{key}.sync_ref_model mixes whole weights, and LoRA trains only adapters. Remove it, or train in full."
    if roles.ref.nnodes:
        yield f"{key}.sync_ref_model needs the reference on the actor's devices. Remove it, or {key}.nnodes."
