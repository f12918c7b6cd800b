# The text-only SmolLM2 learns to name the last word of a list, on a laptop CPU. See last_word/README.md.
defaults:
  - override /model: smollm2_135m
  - override /rollout: native

data:
  prepare:
    path: pkg://recipe.last_word.lists
  train_files: ${cache_dir:}/last-word-v1/train.parquet
  val_files: ${cache_dir:}/last-word-v1/val.parquet
  system_prompt: Answer briefly. # The template's own is three times as long.
  response_prefix: The last word is " # The model then names a word from the start, so no gain is one of format.
  train_batch_size: 8
  val_batch_size: 100
  max_response_length: 2

actor_rollout_ref:
  model:
    enable_gradient_checkpointing: false
  actor:
    optim:
      lr: 1.0e-5
      lr_scheduler_type: cosine
  rollout:
    n: 8

reward:
  custom_reward_function:
    path: pkg://recipe.quickstart.reward

trainer:
  experiment_name: last_word
  total_training_steps: 20
  test_freq: 20
