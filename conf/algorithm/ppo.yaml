# @package _global_
algorithm:
  adv_estimator: gae
actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: vanilla
