data:
  train_files:
  - /tmp/lookonce-release/rows.parquet
  val_files: []
  val_ratio: 0.0
  prepare:
    path: null
    name: prepare
  prompt_key: prompt
  image_key: images
  video_key: videos
  answer_key: null
  require_answer: true
  system_prompt: null
  prompt_template: null
  train_batch_size: 2
  val_batch_size: null
  max_prompt_length: 512
  max_response_length: 6
  filter_overlong_prompts: false
  truncation: error
  filter_overlong_prompts_workers: 1
  return_raw_chat: true
  trust_remote_code: false
  skip_bad_rows: false
  shuffle: true
  dataloader_num_workers: 8
  download_timeout_s: 20.0
  max_pixels: null
  min_pixels: null
  video_fps: 2.0
  max_video_frames: 64
actor_rollout_ref:
  hybrid_engine: true
  model:
    lora_rank: 2
    lora_alpha: 16.0
    target_modules: all-linear
    exclude_modules: null
    lora_adapter_path: null
    path: /tmp/lookonce-release/model
    architecture: null
    freeze: []
    share_prefix: true
    enable_gradient_checkpointing: true
    logits_chunk_size: 512
    feature_cache_gb: 4.0
    use_remove_padding: true
    use_fused_kernels: true
    use_liger: false
    use_shm: false
    trust_remote_code: false
    override_config:
      attn_implementation: null
  actor:
    strategy: fsdp2
    fsdp_config:
      fsdp_size: -1
      ulysses_sequence_parallel_size: null
      reshard_after_forward: true
      forward_prefetch: false
      param_offload: false
      optimizer_offload: false
      offload_policy: false
      model_dtype: fp32
      mixed_precision:
        param_dtype: null
        reduce_dtype: fp32
      full_determinism: false
      use_torch_compile: false
      entropy_checkpointing: true
      entropy_from_logits_with_chunking: true
    megatron:
      tensor_model_parallel_size: null
      pipeline_model_parallel_size: null
      context_parallel_size: null
      expert_model_parallel_size: null
      expert_tensor_parallel_size: null
      dtype: null
      param_offload: false
      grad_offload: false
      optimizer_offload: false
      full_determinism: false
      override_transformer_config: {}
      override_ddp_config: {}
      sequence_parallel: true
      use_distributed_optimizer: true
      use_mbridge: true
    router_replay:
      mode: disabled
    optim:
      lr: 0.001
      betas:
      - 0.9
      - 0.999
      weight_decay: 0.01
      clip_grad: 1.0
      lr_scheduler_type: constant
      lr_warmup_steps: -1
      lr_warmup_steps_ratio: 0.0
      min_lr_ratio: 0.0
      override_optimizer_config: {}
    policy_loss:
      loss_mode: vanilla
    loss_agg_mode: token-mean
    loss_scale_factor: null
    ppo_epochs: 1
    ppo_mini_batch_size: 256
    ppo_micro_batch_size_per_gpu: null
    ppo_max_token_len_per_gpu: 8192
    use_dynamic_bsz: false
    clip_ratio: 0.2
    clip_ratio_low: 0.2
    clip_ratio_high: 0.2
    clip_ratio_c: 3.0
    tau_pos: 1.0
    tau_neg: 1.05
    entropy_coeff: 0.0
    use_kl_loss: false
    kl_loss_coef: 0.001
    kl_loss_type: low_var_kl
    freeze_vision_tower: false
  ref:
    nnodes: 0
    n_gpus_per_node: null
    log_prob_micro_batch_size_per_gpu: null
    log_prob_max_token_len_per_gpu: null
    log_prob_use_dynamic_bsz: null
    strategy: null
    megatron:
      tensor_model_parallel_size: null
      pipeline_model_parallel_size: null
      context_parallel_size: null
      expert_model_parallel_size: null
      expert_tensor_parallel_size: null
      dtype: null
      param_offload: false
      grad_offload: false
      optimizer_offload: false
      full_determinism: false
      override_transformer_config: {}
      override_ddp_config: {}
      sequence_parallel: true
      use_distributed_optimizer: true
      use_mbridge: true
    fsdp_config:
      fsdp_size: -1
      ulysses_sequence_parallel_size: null
      reshard_after_forward: true
      forward_prefetch: false
      param_offload: false
      optimizer_offload: false
      offload_policy: false
      model_dtype: fp32
      mixed_precision:
        param_dtype: null
        reduce_dtype: fp32
      full_determinism: false
      use_torch_compile: false
      entropy_checkpointing: true
      entropy_from_logits_with_chunking: true
  rollout:
    nnodes: 0
    n_gpus_per_node: null
    log_prob_micro_batch_size_per_gpu: null
    log_prob_max_token_len_per_gpu: null
    log_prob_use_dynamic_bsz: null
    tensor_model_parallel_size: 1
    enable_chunked_prefill: true
    enable_prefix_caching: true
    cudagraph_capture_sizes: null
    sleep_level: null
    merge_lora: false
    python: null
    name: native
    'n': 3
    temperature: 1.0
    top_k: -1
    top_p: 1.0
    repetition_penalty: 1.0
    calculate_log_probs: true
    ignore_eos: false
    seed: null
    max_model_len: null
    gpu_memory_utilization: 0.5
    enforce_eager: false
    use_torch_compile: false
    max_num_seqs: 256
    max_num_batched_tokens: 8192
    free_cache_engine: true
    agreement_tolerance: null
    enable_rollout_routing_replay: false
    mode: async
    load_format: dummy
    layered_summon: false
    engine_kwargs:
      vllm: {}
      sglang: {}
    checkpoint_engine:
      update_weights_bucket_megabytes: 2048.0
    val_kwargs:
      'n': 1
      max_response_length: null
      do_sample: false
      temperature: 1.0
      top_k: -1
      top_p: 1.0
algorithm:
  adv_estimator: grpo
  norm_adv_by_std_in_grpo: true
  std_epsilon: 1.0e-06
  gamma: 1.0
  lam: 1.0
  use_kl_in_reward: false
  kl_penalty: kl
  kl_ctrl:
    type: fixed
    kl_coef: 0.001
    target_kl: 0.1
    horizon: 10000
  filter_groups:
    enable: false
    metric: reward
    max_num_gen_batches: 10
  rollout_correction:
    rollout_is: null
    rollout_is_threshold: 2.0
    rollout_is_batch_normalize: false
    rollout_rs: null
    rollout_rs_threshold: null
    bypass_mode: false
    loss_type: ppo_clip
critic:
  nnodes: 0
  n_gpus_per_node: null
  strategy: null
  megatron:
    tensor_model_parallel_size: null
    pipeline_model_parallel_size: null
    context_parallel_size: null
    expert_model_parallel_size: null
    expert_tensor_parallel_size: null
    dtype: null
    param_offload: false
    grad_offload: false
    optimizer_offload: false
    full_determinism: false
    override_transformer_config: {}
    override_ddp_config: {}
    sequence_parallel: true
    use_distributed_optimizer: true
    use_mbridge: true
  fsdp:
    fsdp_size: -1
    ulysses_sequence_parallel_size: null
    reshard_after_forward: true
    forward_prefetch: false
    param_offload: false
    optimizer_offload: false
    offload_policy: false
    model_dtype: fp32
    mixed_precision:
      param_dtype: null
      reduce_dtype: fp32
    full_determinism: false
    use_torch_compile: false
    entropy_checkpointing: true
    entropy_from_logits_with_chunking: true
  model:
    lora_rank: 0
    lora_alpha: 16.0
    target_modules: all-linear
    exclude_modules: null
    lora_adapter_path: null
    path: null
    override_config:
      attn_implementation: null
  optim:
    lr: 0.001
    betas:
    - 0.9
    - 0.999
    weight_decay: 0.01
    clip_grad: 1.0
    lr_scheduler_type: constant
    lr_warmup_steps: -1
    lr_warmup_steps_ratio: 0.0
    min_lr_ratio: 0.0
    override_optimizer_config: {}
  cliprange_value: 0.5
  ppo_mini_batch_size: null
  ppo_micro_batch_size_per_gpu: null
  ppo_max_token_len_per_gpu: null
  use_dynamic_bsz: null
  ppo_epochs: null
  loss_agg_mode: null
reward:
  functions:
  - geo3k
  weights: []
  routes: {}
  kwargs: {}
  plugins: []
  timeout_s: 60.0
  fallback_score: 0.0
  num_gpus: 0.0
  reward_manager:
    name: naive
  reward_kwargs:
    overlong_buffer_cfg:
      enable: false
      len: 0
      penalty_factor: 1.0
      log: false
    max_resp_len: null
  custom_reward_function:
    path: /tmp/lookonce-release/reward.py
    name: compute_score
    reward_kwargs: {}
  num_workers: 2
trainer:
  device: cpu
  executor: inline
  nnodes: 1
  n_gpus_per_node: 1
  device_memory_gb: null
  device_peak_tflops: null
  v1:
    trainer_mode: sync
  seed: 1
  total_epochs: 30
  total_training_steps: 2
  critic_warmup: 0
  skip_unneeded_work: true
  max_nonfinite_steps: 3
  phase_timeout_s: 600.0
  startup_timeout_s: null
  max_restarts: 0
  val_before_train: true
  val_only: false
  val_shuffled_images: false
  test_freq: -1
  logger:
  - console
  log_freq: 1
  log_train_generations: 0
  log_val_generations: 0
  wandb:
    host: null
    group: null
  project_name: lookonce
  experiment_name: default
  default_local_dir: /tmp/lookonce-release/lora
  save_freq: 1
  max_actor_ckpt_to_keep: null
  max_critic_ckpt_to_keep: null
  resume_mode: auto
  resume_from_path: null
  export_dtype: fp32
  rollout_data_dir: /tmp/lookonce-release/lora/rollouts
  validation_data_dir: null
global_profiler:
  steps: null
  tool: torch
ray_kwargs:
  ray_init:
    address: null
    num_cpus: null
    runtime_env: {}
