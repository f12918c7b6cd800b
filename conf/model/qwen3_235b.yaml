# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen3-235B-A22B
    architecture: qwen3_235b
