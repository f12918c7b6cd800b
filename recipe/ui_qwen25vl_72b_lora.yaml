# LoRA on Qwen2.5-VL-72B for UI actions, on one node, with ms-swift 3's defaults. See ui_qwen25vl_72b_lora/README.md.
defaults:
  - override /model: qwen25vl_72b
  - override /strategy: fsdp2
  - override /rollout: vllm

data:
  train_files: data/ui.json
  train_batch_size: 2 # 8 GPUs x 1 response, in groups of 4.
  max_prompt_length: 2048
  max_response_length: 2048
  max_pixels: 640000
  filter_overlong_prompts: true
  skip_bad_rows: true
  require_answer: false
  dataloader_num_workers: 4

reward:
  functions: [ui_action, think_answer_format]

algorithm:
  std_epsilon: 1.0e-4

actor_rollout_ref:
  model:
    lora_rank: 8
    lora_alpha: 32
    target_modules: all-linear
    freeze: [vision, aligner]
  actor:
    ppo_mini_batch_size: 2
    ppo_micro_batch_size_per_gpu: 1
    loss_agg_mode: seq-mean-token-mean
    clip_ratio_c: null
    use_kl_loss: true
    kl_loss_coef: 0.04
    kl_loss_type: k3
    optim:
      lr: 1.0e-6
      lr_scheduler_type: cosine
      lr_warmup_steps_ratio: 0.05
      weight_decay: 0.1
      betas: [0.9, 0.95]
    fsdp_config:
      fsdp_size: -1
      ulysses_sequence_parallel_size: 1
      offload_policy: true # ZeRO-3 with offload.
      param_offload: true
      optimizer_offload: true
  rollout:
    n: 4
    temperature: 1.1
    top_k: 80
    top_p: 1.0
    tensor_model_parallel_size: 8
    gpu_memory_utilization: 0.3
    max_model_len: 2048
    sleep_level: 1
    val_kwargs: {n: 4, do_sample: true, temperature: 1.1, top_k: 80, top_p: 1.0}

trainer:
  nnodes: 1
  n_gpus_per_node: 8
  seed: 42
  total_epochs: 1
  val_before_train: false
  test_freq: 1000 # Once there are data.val_files.
  save_freq: 2000
  max_actor_ckpt_to_keep: 2
  export_dtype: bf16
  logger: [console, swanlab]
  log_train_generations: 8
  experiment_name: ui
  default_local_dir: output/ui
  rollout_data_dir: ${trainer.default_local_dir}/completions
