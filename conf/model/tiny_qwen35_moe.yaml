# @package _global_
actor_rollout_ref:
  model:
    path: ${cache_dir:}/tiny-v1/tiny_qwen35_moe
    architecture: null
