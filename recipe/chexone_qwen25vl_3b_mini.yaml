# Two steps of chexone_qwen25vl_3b on a CPU, with a random model and generated rows.
defaults:
  - chexone_qwen25vl_3b
  - _self_
  - override /model: tiny_qwen25vl
  - override /device: cpu

data:
  prepare: {path: pkg://recipe.miniatures, name: chexone_qwen25vl_3b}
  train_files:
    - ${cache_dir:}/miniatures-v1/chexone_qwen25vl_3b/findings.json
    - ${cache_dir:}/miniatures-v1/chexone_qwen25vl_3b/view.json#2
    - ${cache_dir:}/miniatures-v1/chexone_qwen25vl_3b/phrase_grounding.json#2
  train_batch_size: 4
  max_response_length: 8

reward:
  kwargs:
    Report: {metric: bertscore}

actor_rollout_ref:
  model:
    path: ${cache_dir:}/miniatures-v1/chexone_qwen25vl_3b/model
  actor:
    optim: {lr: 1.0e-3}
  rollout:
    tensor_model_parallel_size: 1

trainer:
  n_gpus_per_node: 1
  total_training_steps: 2
  logger: [console]
  default_local_dir: checkpoints/lookonce/chexone_qwen25vl_3b_mini
