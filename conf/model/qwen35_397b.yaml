# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen3.5-397B-A17B
    architecture: qwen35_397b
