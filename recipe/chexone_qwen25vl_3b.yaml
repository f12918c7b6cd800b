# CheXOne's GRPO stage, with ms-swift 3's defaults. See chexone_qwen25vl_3b/README.md.
defaults:
  - override /model: qwen25vl_3b
  - override /strategy: fsdp2
  - override /rollout: vllm
  - override /reward: chexone

data:
  train_files:
    - data/cxr/findings_a.json
    - data/cxr/impression_a.json
    - data/cxr/findings_b.json
    - data/cxr/impression_b.json#100000
    - data/cxr/vqa_a.json
    - data/cxr/vqa_b.json
    - data/cxr/classification.json
    - data/cxr/temporal.json#2000
    - data/cxr/view.json#20000
    - data/cxr/abnormality_grounding.json#20000
    - data/cxr/tube_segmentation.json#3000
    - data/cxr/phrase_grounding.json#2000
    - data/cxr/pneumothorax.json#10000
    - data/cxr/findings_indication_a.json#50000
    - data/cxr/impression_indication_a.json#50000
    - data/cxr/findings_indication_b.json#50000
    - data/cxr/impression_indication_b.json#50000
    - data/cxr/progression_findings.json#50000
    - data/cxr/progression_impression.json#50000
  system_prompt: You are a helpful assistant.
  train_batch_size: 64 # 8 GPUs x 8 responses x 8 passes, in groups of 8.
  max_prompt_length: 4096
  max_response_length: 2048
  max_pixels: 262144
  filter_overlong_prompts: true
  skip_bad_rows: true
  require_answer: false
  dataloader_num_workers: 4

reward:
  shared_gpu_memory_gb: 4 # For RadCliQ's three BERT models, which the original also runs on the trainer's GPUs.

algorithm:
  std_epsilon: 1.0e-4

actor_rollout_ref:
  model:
    freeze: [vision]
    override_config:
      attn_implementation: flash_attention_2
  actor:
    ppo_mini_batch_size: 64
    ppo_micro_batch_size_per_gpu: 8
    loss_agg_mode: seq-mean-token-mean
    clip_ratio_c: null
    use_kl_loss: true
    kl_loss_coef: 0.001
    kl_loss_type: k3
    optim:
      lr: 1.0e-6
      lr_scheduler_type: cosine
      lr_warmup_steps_ratio: 0.05
      weight_decay: 0.1
      betas: [0.9, 0.95]
      clip_grad: 0.5
    fsdp_config:
      ulysses_sequence_parallel_size: 1
      reshard_after_forward: false # ZeRO-2.
      param_offload: true
      optimizer_offload: true
  ref:
    fsdp_config:
      param_offload: true
  rollout:
    n: 8
    temperature: 1.0
    top_k: 50
    top_p: 0.9
    repetition_penalty: 1.1
    tensor_model_parallel_size: 4
    gpu_memory_utilization: 0.5
    max_model_len: 4096
    sleep_level: 1
    val_kwargs: {n: 8, do_sample: true, temperature: 1.0, top_k: 50, top_p: 0.9}

trainer:
  nnodes: 1
  n_gpus_per_node: 8
  seed: 42
  total_epochs: 1
  val_before_train: false
  test_freq: 100 # Once there are data.val_files.
  save_freq: 100
  max_actor_ckpt_to_keep: 1
  export_dtype: bf16
  logger: [console, wandb]
  log_freq: 50
  log_train_generations: 8
  experiment_name: chexone_grpo
  default_local_dir: output/chexone
  rollout_data_dir: ${trainer.default_local_dir}/completions
