"""Finds settings of the estimator, the loss and the reference that the job's other choices leave without an effect."""

import functools
from collections.abc import Iterator
from typing import Any

from conf.algorithm_schema import ESTIMATORS, POLICY_LOSSES, WHITENED_ESTIMATORS
from conf.schema import Config

_ACTOR, _REF = "actor_rollout_ref.actor", "actor_rollout_ref.ref"
_LOSS = f"{_ACTOR}.policy_loss"


def algorithm_notices(config: Config, total_steps: int = 0) -> Iterator[str]:
    """Yields one line for each such setting. `total_steps` is 0 if it is not known."""
    yield from _unread_keys(config)
    yield from _without_drift(config)
    algorithm, reward, ref = config.algorithm, config.reward, config.actor_rollout_ref.ref
    has_one_reward = len(reward.functions) < 2 and not reward.reward_kwargs.overlong_buffer_cfg.enable
    if algorithm.adv_estimator == "gdpo" and has_one_reward and not algorithm.gdpo_reward_keys:
        yield (
            "With one reward, gdpo is only grpo with whitening. If the reward returns several numbers, name them in "
            "algorithm.gdpo_reward_keys."
        )
    if config.needs_reference and ref.sync_ref_model and 0 < total_steps <= ref.ref_model_sync_steps:
        yield (
            f"The reference first moves after step {ref.ref_model_sync_steps}, and the run ends at step {total_steps}. "
            f"Lower {_REF}.ref_model_sync_steps."
        )


def _without_drift(config: Config) -> Iterator[str]:
    """Finds the options that act on a change of the log-probs within a step, in a job whose steps have one update."""
    actor = config.actor_rollout_ref.actor
    has_one_update = actor.ppo_epochs == 1 and actor.ppo_mini_batch_size >= config.data.train_batch_size
    if not has_one_update or config.algorithm.rollout_correction.bypass_mode:
        return
    cause = "A step has one update, whose log-probs equal the old ones"
    if actor.policy_loss.loss_mode == "kl_cov":
        yield f"{cause}, so kl_cov penalizes nothing. Lower {_ACTOR}.ppo_mini_batch_size."
    if actor.masks_by_drift:
        yield (
            f"{cause}, so off_policy_sequence_mask_delta masks nothing. Lower {_ACTOR}.ppo_mini_batch_size, or set "
            f"{_ACTOR}.off_policy_sequence_mask_source=rollout."
        )


def _unread_keys(config: Config) -> Iterator[str]:
    """Finds the keys that are set, and that nothing reads. A user's own function may read any key of its section."""
    algorithm, actor = config.algorithm, config.actor_rollout_ref.actor
    estimator, loss = algorithm.adv_estimator, actor.policy_loss.loss_mode
    is_own_estimator, is_own_loss = estimator not in ESTIMATORS, loss not in POLICY_LOSSES
    # The keys, whether they are read, and what they need.
    needs = [
        (
            ("algorithm.gdpo_reward_keys", "algorithm.gdpo_reward_weights"),
            estimator == "gdpo" or is_own_estimator,
            "adv_estimator=gdpo",
        ),
        (
            ("algorithm.whiten_over",),
            estimator in WHITENED_ESTIMATORS or algorithm.normalize_advantages or is_own_estimator,
            "normalize_advantages, or an estimator that whitens",
        ),
        (
            (f"{_LOSS}.clip_cov_ratio", f"{_LOSS}.clip_cov_lb", f"{_LOSS}.clip_cov_ub"),
            loss == "clip_cov" or is_own_loss,
            "loss_mode=clip_cov",
        ),
        ((f"{_LOSS}.kl_cov_ratio", f"{_LOSS}.ppo_kl_coef"), loss == "kl_cov" or is_own_loss, "loss_mode=kl_cov"),
        ((f"{_ACTOR}.use_unbiased_kl",), actor.use_kl_loss, "use_kl_loss"),
        (
            (f"{_ACTOR}.off_policy_sequence_mask_source",),
            actor.off_policy_sequence_mask_delta is not None,
            "off_policy_sequence_mask_delta",
        ),
        ((f"{_ACTOR}.data_loader_seed",), actor.shuffle or bool(config.critic.shuffle), "shuffle"),
        ((f"{_REF}.sync_ref_model",), actor.use_kl_loss or algorithm.use_kl_in_reward, "a KL term"),
        (
            (f"{_REF}.ref_model_sync_steps", f"{_REF}.ref_model_mixup_alpha"),
            config.actor_rollout_ref.ref.sync_ref_model,
            "sync_ref_model",
        ),
    ]
    default = Config()
    for keys, is_read, need in needs:
        if not is_read and (idle := [key for key in keys if _value(config, key) != _value(default, key)]):
            yield f"No effect without {need}: {', '.join(idle)}."


def _value(config: Config, key: str) -> Any:
    return functools.reduce(getattr, key.split("."), config)
