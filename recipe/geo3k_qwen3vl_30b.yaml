# verl's Geometry3K example for Qwen3-VL-30B-A3B. See geo3k_qwen3vl_30b/README.md.
# The nodes, fsdp_size, and the engine's TP and memory differ by device, and come from conf/layouts.yaml.
defaults:
  - override /model: qwen3vl_30b
  - override /strategy: fsdp2
  - override /rollout: vllm
  - override /rollout_correction: seq_is_token_rs

data:
  train_batch_size: 512
  max_prompt_length: 1024
  max_response_length: 2048
  filter_overlong_prompts: true

actor_rollout_ref:
  model:
    enable_gradient_checkpointing: true
  actor:
    ppo_mini_batch_size: 128
    ppo_max_token_len_per_gpu: 12288 # Each micro-batch moves all experts, so it should be large. This holds any group.
    entropy_coeff: 0.0
    use_kl_loss: true
    kl_loss_coef: 0.01
    kl_loss_type: low_var_kl
    optim:
      lr: 1.0e-6
    fsdp_config:
      reshard_after_forward: true
      forward_prefetch: true
      param_offload: false
      optimizer_offload: false
  ref:
    log_prob_max_token_len_per_gpu: 32768
    fsdp_config:
      reshard_after_forward: true
      forward_prefetch: true
      param_offload: true
  rollout:
    n: 5
    log_prob_max_token_len_per_gpu: 32768
    max_num_batched_tokens: 20000
    enable_chunked_prefill: true
    enforce_eager: false
    free_cache_engine: true

trainer:
  n_gpus_per_node: 8
  total_epochs: 15
  val_before_train: true
  test_freq: 5
  save_freq: 5
  export_dtype: bf16
  logger: [console, wandb]
  project_name: verl_grpo_geo3k
  experiment_name: qwen3_vl_30b_a3b_grpo
  default_local_dir: checkpoints/qwen3_vl_30b_a3b_grpo
