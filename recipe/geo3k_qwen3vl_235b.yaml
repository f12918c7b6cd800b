# verl's Geometry3K example for Qwen3-VL-235B-A22B. See geo3k_qwen3vl_235b/README.md.
defaults:
  - override /model: qwen3vl_235b
  - override /strategy: megatron
  - override /rollout: vllm

data:
  train_batch_size: 512
  max_prompt_length: 1024
  max_response_length: 2048
  filter_overlong_prompts: true

actor_rollout_ref:
  actor:
    ppo_mini_batch_size: 128
    use_dynamic_bsz: true
    ppo_max_token_len_per_gpu: 4096
    ppo_micro_batch_size_per_gpu: 1 # Counts only with use_dynamic_bsz off, as do the two below.
    entropy_coeff: 0.0
    use_kl_loss: true
    kl_loss_coef: 0.01
    kl_loss_type: low_var_kl
    optim:
      lr: 1.0e-6
      override_optimizer_config:
        optimizer_cpu_offload: true
        optimizer_offload_fraction: 1
        overlap_cpu_optimizer_d2h_h2d: true
        use_precision_aware_optimizer: true
    megatron:
      tensor_model_parallel_size: 4
      pipeline_model_parallel_size: 8
      context_parallel_size: 2
      expert_model_parallel_size: 8
      expert_tensor_parallel_size: 1
      param_offload: true
      grad_offload: true
      optimizer_offload: true
      override_transformer_config:
        account_for_embedding_in_pipeline_split: true
        account_for_loss_in_pipeline_split: true
        recompute_granularity: full
        recompute_method: uniform
        recompute_num_layers: 1
        gradient_accumulation_fusion: true
        moe_router_dtype: fp32
        moe_token_dispatcher_type: flex
        moe_enable_deepep: true
        moe_permute_fusion: true
  ref:
    log_prob_use_dynamic_bsz: true
    log_prob_max_token_len_per_gpu: 4096
    log_prob_micro_batch_size_per_gpu: 1
    megatron:
      param_offload: true
  rollout:
    n: 5
    tensor_model_parallel_size: 16
    gpu_memory_utilization: 0.7
    log_prob_use_dynamic_bsz: true
    log_prob_max_token_len_per_gpu: 4096
    log_prob_micro_batch_size_per_gpu: 1

trainer:
  nnodes: 8
  n_gpus_per_node: 8
  total_epochs: 15
  test_freq: 5
  save_freq: 20
  export_dtype: bf16
  logger: [console, wandb]
  project_name: verl_grpo_example_geo3k
  experiment_name: qwen3_vl_235b_megatron
