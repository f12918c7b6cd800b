# @package _global_
algorithm:
  sft:
    enable: false
  adv_estimator: grpo
  norm_adv_by_std_in_grpo: false
  filter_groups:
    enable: false
actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: vanilla
    loss_agg_mode: seq-mean-token-sum-norm
    loss_scale_factor: ${data.max_response_length}
    clip_ratio_low: 0.2
    clip_ratio_high: 0.2
