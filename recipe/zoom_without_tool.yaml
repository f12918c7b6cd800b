# The control for recipe=zoom: the same two stages, with no tool. See zoom/README.md.
defaults:
  - zoom
  - _self_

actor_rollout_ref:
  rollout:
    multi_turn:
      tools: []
      max_assistant_turns: null

trainer:
  cold_start: zoom_sft_without_tool
  experiment_name: zoom_without_tool
