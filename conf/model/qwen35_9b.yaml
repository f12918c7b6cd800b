# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen3.5-9B
    architecture: qwen35_9b
