# SmolVLM learns where to zoom in, on a laptop CPU. See zoom/README.md.
defaults:
  - override /model: smolvlm_256m
  - override /rollout: native

data:
  prepare:
    path: pkg://recipe.zoom.rows
  train_files: ${cache_dir:}/zoom-v1/train.parquet
  val_files: ${cache_dir:}/zoom-v1/val.parquet
  train_batch_size: 4
  shuffle: false # In file order a batch has the red locker in each place once, so no fixed zoom is paid more.
  val_batch_size: 50
  max_response_length: 120 # A call, the tool's answer and the number take 106 tokens.
  max_pixels: 65536

actor_rollout_ref:
  model:
    path: ${trainer.default_local_dir}_sft/final
    # Only the aligner trains. Updates to the decoder make it choose one zoom for all pictures within a few steps.
    freeze: [vision, language]
    enable_gradient_checkpointing: false
  actor:
    optim:
      lr: 3.0e-4
      lr_scheduler_type: linear
      min_lr_ratio: 0.5
  rollout:
    n: 8
    multi_turn:
      tools: [zoom]
      max_assistant_turns: 2

reward:
  custom_reward_function:
    path: pkg://recipe.zoom.reward

trainer:
  cold_start: zoom_sft
  experiment_name: zoom
  total_training_steps: 40
  test_freq: 40
