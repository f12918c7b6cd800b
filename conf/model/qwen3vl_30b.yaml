# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen3-VL-30B-A3B-Instruct
    architecture: qwen3vl_30b
