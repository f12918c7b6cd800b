# Two steps of geo3k_qwen3vl_235b on a CPU, with a random model and generated rows.
defaults:
  - geo3k_qwen3vl_235b
  - _self_
  - override /model: tiny_qwen3vl_moe
  - override /device: cpu

data:
  prepare: {path: pkg://recipe.miniatures, name: geo3k_qwen3vl_235b}
  train_files: ${cache_dir:}/miniatures-v1/geo3k_qwen3vl_235b/train.parquet
  val_files: ${cache_dir:}/miniatures-v1/geo3k_qwen3vl_235b/test.parquet
  train_batch_size: 4
  max_response_length: 8

actor_rollout_ref:
  model:
    path: ${cache_dir:}/miniatures-v1/geo3k_qwen3vl_235b/model
  actor:
    ppo_mini_batch_size: 2
    optim: {lr: 1.0e-3}
    megatron:
      tensor_model_parallel_size: 2
      pipeline_model_parallel_size: 1
      context_parallel_size: 1
      expert_model_parallel_size: 2
  rollout:
    tensor_model_parallel_size: 2

trainer:
  nnodes: 1
  n_gpus_per_node: 2
  total_training_steps: 2
  logger: [console]
  default_local_dir: checkpoints/lookonce/geo3k_qwen3vl_235b_mini
