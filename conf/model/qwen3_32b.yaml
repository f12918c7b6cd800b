# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen3-32B
    architecture: qwen3_32b
