# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-VL-32B-Instruct
    architecture: qwen25vl_32b
