# SmolVLM learns to count circles, on a laptop CPU. See quickstart/README.md.
defaults:
  - override /model: smolvlm_256m
  - override /rollout: native

data:
  prepare:
    path: pkg://recipe.quickstart.pictures
  train_files: ${cache_dir:}/quickstart-v1/train.parquet
  val_files: ${cache_dir:}/quickstart-v1/val.parquet
  train_batch_size: 8
  shuffle: false # In file order each batch has every count twice, which steadies training.
  val_batch_size: 50
  max_response_length: 3
  max_pixels: 65536 # One tile of 256 x 256: 16 image tokens.

actor_rollout_ref:
  model:
    freeze: [vision]
    enable_gradient_checkpointing: false
  actor:
    optim:
      lr: 5.0e-6
      # Both keep the answers from swinging between too high and too low.
      lr_scheduler_type: cosine
      betas: [0.7, 0.999]
  rollout:
    n: 8

reward:
  custom_reward_function:
    path: pkg://recipe.quickstart.reward

trainer:
  experiment_name: quickstart
  total_training_steps: 20
  test_freq: 10
