# @package _global_
# A lower bound of 1 - 10 never binds.
algorithm:
  sft:
    enable: false
  adv_estimator: grpo
  norm_adv_by_std_in_grpo: true
  filter_groups:
    enable: false
actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: cispo
    clip_ratio_low: 10
    clip_ratio_high: 0.2
    loss_agg_mode: token-mean
