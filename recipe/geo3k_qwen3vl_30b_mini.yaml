# Two steps of geo3k_qwen3vl_30b on a CPU, with a random model and generated rows.
defaults:
  - geo3k_qwen3vl_30b
  - _self_
  - override /model: tiny_qwen3vl_moe
  - override /device: cpu

data:
  prepare: {path: pkg://recipe.miniatures, name: geo3k_qwen3vl_30b}
  train_files: ${cache_dir:}/miniatures-v1/geo3k_qwen3vl_30b/train.parquet
  val_files: ${cache_dir:}/miniatures-v1/geo3k_qwen3vl_30b/test.parquet
  train_batch_size: 4
  max_response_length: 8

actor_rollout_ref:
  model:
    path: ${cache_dir:}/miniatures-v1/geo3k_qwen3vl_30b/model
  actor:
    ppo_mini_batch_size: 2
    optim: {lr: 1.0e-3}
  rollout:
    tensor_model_parallel_size: 2

trainer:
  n_gpus_per_node: 2
  total_training_steps: 2
  logger: [console]
  default_local_dir: checkpoints/lookonce/geo3k_qwen3vl_30b_mini
