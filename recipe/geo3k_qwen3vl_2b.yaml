# slime's Geometry3K example, with slime's defaults. See geo3k_qwen3vl_2b/README.md.
defaults:
  - override /model: qwen3vl_2b
  - override /strategy: megatron
  - override /rollout: sglang
  - override /reward: math

data:
  train_files: chenhegu/geo3k_imgurl@train
  val_files: geo3k=chenhegu/geo3k_imgurl@test
  prompt_key: problem
  answer_key: answer
  train_batch_size: 64
  max_prompt_length: 4096 # slime has no limit.
  max_response_length: 4096

algorithm:
  kl_ctrl:
    kl_coef: 0.0

actor_rollout_ref:
  model:
    architecture: qwen3vl_2b
  actor:
    ppo_mini_batch_size: 64
    use_dynamic_bsz: true
    ppo_max_token_len_per_gpu: 4096
    loss_agg_mode: seq-mean-token-mean
    clip_ratio_low: 0.2
    clip_ratio_high: 0.28
    clip_ratio_c: null
    entropy_coeff: 0.0
    use_kl_loss: true # At weight 0, it is only logged.
    kl_loss_coef: 0.0
    kl_loss_type: low_var_kl
    optim:
      lr: 1.0e-6
      lr_scheduler_type: constant
      weight_decay: 0.1
      betas: [0.9, 0.98]
    megatron:
      tensor_model_parallel_size: 1
      pipeline_model_parallel_size: 1
      context_parallel_size: 1
      expert_model_parallel_size: 1
      expert_tensor_parallel_size: 1
      param_offload: true
      grad_offload: true
      optimizer_offload: true
      override_transformer_config:
        recompute_method: uniform
        recompute_num_layers: 1
        attention_backend: flash
        attention_softmax_in_fp32: true
      override_ddp_config:
        grad_reduce_in_fp32: true
  ref:
    megatron:
      param_offload: true
  rollout:
    n: 8
    temperature: 0.8
    tensor_model_parallel_size: 1
    gpu_memory_utilization: 0.6
    cudagraph_capture_sizes:
      [1, 2, 4, 8, 16, 24, 32, 40, 48, 56, 64, 72, 80, 88, 96, 104, 112, 120, 128, 136, 144, 152, 160, 168, 176, 184,
       192, 200, 208, 216, 224, 232, 240, 248, 256]
    checkpoint_engine:
      update_weights_bucket_megabytes: 512
    val_kwargs: # slime validates at the training temperature.
      n: 1
      do_sample: true
      temperature: 0.8
      max_response_length: 4096

trainer:
  nnodes: 1
  n_gpus_per_node: 8
  seed: 42
  total_training_steps: 3000
  test_freq: 5
  save_freq: -1
  export_dtype: bf16
  logger: [console, wandb]
  project_name: slime_qwen3_vl
  experiment_name: qwen3_vl_2b_slime_ref_3kiter
  wandb:
    group: qwen3_vl_2b_slime_ref_3kiter
