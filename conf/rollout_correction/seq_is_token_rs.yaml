# @package _global_
algorithm:
  rollout_correction:
    rollout_is: sequence
    rollout_rs: token_k1
    bypass_mode: false
    rollout_is_threshold: 2.0
    rollout_is_batch_normalize: true
    rollout_rs_threshold: 0.6_1.6
    loss_type: ppo_clip
