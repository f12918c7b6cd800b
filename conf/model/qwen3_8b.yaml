# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen3-8B
    architecture: qwen3_8b
