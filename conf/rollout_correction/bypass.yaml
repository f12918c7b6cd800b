# @package _global_
algorithm:
  rollout_correction:
    rollout_is: null
    rollout_rs: null
    bypass_mode: true
