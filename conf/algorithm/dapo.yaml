# @package _global_
algorithm:
  sft:
    enable: false
  adv_estimator: grpo
  use_kl_in_reward: false
  filter_groups:
    enable: true
  norm_adv_by_std_in_grpo: true
actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: vanilla
    clip_ratio_low: 0.2
    clip_ratio_high: 0.28
    use_kl_loss: false
    loss_agg_mode: token-mean
