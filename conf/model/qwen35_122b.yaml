# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen3.5-122B-A10B
    architecture: qwen35_122b
