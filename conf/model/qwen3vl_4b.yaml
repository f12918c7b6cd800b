# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen3-VL-4B-Instruct
    architecture: qwen3vl_4b
