# @package _global_
# A lower bound of 1 - 10 never binds.
algorithm:
  adv_estimator: grpo
actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: cispo
    clip_ratio_low: 10
    clip_ratio_high: 0.2
