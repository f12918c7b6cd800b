# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-VL-3B-Instruct
    architecture: qwen25vl_3b
