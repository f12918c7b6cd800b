# Two steps of ui_qwen25vl_72b_lora on a CPU, with a random model and generated rows.
defaults:
  - ui_qwen25vl_72b_lora
  - _self_
  - override /model: tiny_qwen25vl
  - override /device: cpu

data:
  prepare: {path: pkg://recipe.miniatures, name: ui_qwen25vl_72b_lora}
  train_files: ${cache_dir:}/miniatures-v1/ui_qwen25vl_72b_lora/ui.json
  max_response_length: 8

actor_rollout_ref:
  model:
    path: ${cache_dir:}/miniatures-v1/ui_qwen25vl_72b_lora/model
  actor:
    optim: {lr: 1.0e-3}
  rollout:
    tensor_model_parallel_size: 1

trainer:
  n_gpus_per_node: 1
  total_training_steps: 2
  logger: [console]
  default_local_dir: checkpoints/lookonce/ui_qwen25vl_72b_lora_mini
