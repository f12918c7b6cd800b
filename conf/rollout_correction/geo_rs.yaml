# @package _global_
algorithm:
  rollout_correction:
    rollout_is: null
    rollout_rs: seq_mean_k1
    bypass_mode: false
    rollout_rs_threshold: 0.999_1.001
    rollout_is_batch_normalize: false
    loss_type: ppo_clip
