# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen3.5-27B
    architecture: qwen35_27b
