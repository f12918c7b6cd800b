# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen3-30B-A3B
    architecture: qwen3_30b
