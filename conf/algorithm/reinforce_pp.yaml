# @package _global_
algorithm:
  adv_estimator: reinforce_plus_plus
actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: vanilla
