# Two steps of a tiny random model, offline. See smoke/README.md.
defaults:
  - override /model: tiny_qwen3vl
  - override /rollout: native

data:
  prepare:
    path: pkg://recipe.smoke.pictures
  train_files: ${cache_dir:}/smoke-v1/train.parquet
  val_files: ${cache_dir:}/smoke-v1/val.parquet
  train_batch_size: 4
  max_response_length: 8

actor_rollout_ref:
  actor:
    use_kl_loss: true
    optim:
      lr: 1.0e-3
  rollout:
    n: 4

reward:
  custom_reward_function:
    path: pkg://recipe.smoke.reward

trainer:
  experiment_name: smoke
  total_training_steps: 2
  test_freq: 2
