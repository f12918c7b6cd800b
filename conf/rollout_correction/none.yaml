# @package _global_
algorithm:
  rollout_correction:
    rollout_is: null
    rollout_rs: null
    bypass_mode: false
    rollout_is_batch_normalize: false
    loss_type: ppo_clip
