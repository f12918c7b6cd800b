# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen3.5-0.8B
    architecture: qwen35_0_8b
