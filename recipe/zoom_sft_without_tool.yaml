# The first stage of recipe=zoom_without_tool: the same pictures and answers as zoom_sft, with no call.
defaults:
  - zoom_sft
  - _self_

data:
  train_files: ${cache_dir:}/zoom-v1/sft_without_tool.parquet

actor_rollout_ref:
  rollout:
    multi_turn:
      tools: []

trainer:
  experiment_name: zoom_sft_without_tool
