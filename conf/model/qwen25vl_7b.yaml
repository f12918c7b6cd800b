# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-VL-7B-Instruct
    architecture: qwen25vl_7b
