# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen3-VL-2B-Instruct
    architecture: ${if_typed:model,qwen3vl_2b} # As the default, it says nothing about another path.
