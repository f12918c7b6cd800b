# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen3.5-2B
    architecture: qwen35_2b
