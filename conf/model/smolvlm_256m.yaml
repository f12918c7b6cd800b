# @package _global_
actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolVLM-256M-Instruct
    architecture: null
