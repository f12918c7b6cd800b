# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen3-VL-235B-A22B-Instruct
    architecture: qwen3vl_235b
