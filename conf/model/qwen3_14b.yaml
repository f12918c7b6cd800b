# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen3-14B
    architecture: qwen3_14b
