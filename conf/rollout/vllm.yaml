# @package _global_
actor_rollout_ref:
  rollout:
    name: vllm
