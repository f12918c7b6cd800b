# @package _global_
algorithm:
  sft:
    enable: false
  adv_estimator: rloo
  norm_adv_by_std_in_grpo: true
  filter_groups:
    enable: false
actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: vanilla
    clip_ratio_low: 0.2
    clip_ratio_high: 0.2
    loss_agg_mode: token-mean
