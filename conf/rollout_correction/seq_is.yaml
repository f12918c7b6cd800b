# @package _global_
algorithm:
  rollout_correction:
    rollout_is: sequence
    rollout_rs: null
    bypass_mode: false
    rollout_is_threshold: 2.0
    rollout_is_batch_normalize: false
    loss_type: ppo_clip
