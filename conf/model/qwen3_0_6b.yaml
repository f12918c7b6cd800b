# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen3-0.6B
    architecture: qwen3_0_6b
