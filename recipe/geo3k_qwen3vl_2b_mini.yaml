# Two steps of geo3k_qwen3vl_2b on a CPU, with a random model and generated rows.
defaults:
  - geo3k_qwen3vl_2b
  - _self_
  - override /model: tiny_qwen3vl
  - override /device: cpu

data:
  prepare: {path: pkg://recipe.miniatures, name: geo3k_qwen3vl_2b}
  train_files: ${cache_dir:}/miniatures-v1/geo3k_qwen3vl_2b/train.parquet
  val_files: geo3k=${cache_dir:}/miniatures-v1/geo3k_qwen3vl_2b/test.parquet
  train_batch_size: 4
  max_response_length: 8

actor_rollout_ref:
  model:
    path: ${cache_dir:}/miniatures-v1/geo3k_qwen3vl_2b/model
    architecture: null
  actor:
    optim: {lr: 1.0e-3}
  rollout:
    val_kwargs: {max_response_length: 8}

trainer:
  n_gpus_per_node: 1
  total_training_steps: 2
  logger: [console]
  default_local_dir: checkpoints/lookonce/geo3k_qwen3vl_2b_mini
