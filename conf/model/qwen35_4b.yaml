# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen3.5-4B
    architecture: qwen35_4b
