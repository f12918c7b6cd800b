# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen3-1.7B
    architecture: qwen3_1_7b
