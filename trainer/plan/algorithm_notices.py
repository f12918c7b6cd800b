"""Finds settings of the estimator, the loss and the reference that the job's other choices leave without an effect."""

import functools
from collections.abc import Iterator
from typing import Any

from conf.algorithm_schema import ESTIMATORS, POLICY_LOSSES, WHITENED_ESTIMATORS
from conf.schema import Config

_ACTOR, _REF = "actor_rollout_ref.actor", "actor_rollout_ref.ref"
_LOSS = f"{_ACTOR}.policy_loss"


def algorithm_notices(config: Config) -> Iterator[str]:
    """Yields one line for each such setting. A user's own function may read any key of its section."""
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
