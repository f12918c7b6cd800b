# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen3.5-35B-A3B
    architecture: qwen35_35b
