# Where each model runs, on GPUs of 80 GiB and NPUs of 64. A CPU takes none of this.
# A section applies if the job has every word of its name; later ones win. Recipes and typed arguments outrank them.
# What is not said here is the default: FSDP2 over all devices of one node, and an engine on each. The plan chooses
# token budgets and recomputation by the memory that is left.

qwen25vl_3b: &small
  megatron:
    actor_rollout_ref.actor.megatron: {grad_offload: true, optimizer_offload: true}

qwen3vl_4b: &dense_4b
  <<: *small
  fsdp2:
    actor_rollout_ref.ref.fsdp_config.param_offload: true # One card has no room for it beside an update.

qwen3vl_8b: &dense_8b
  any:
    trainer.n_gpus_per_node: 8
    actor_rollout_ref.rollout: {tensor_model_parallel_size: 2, gpu_memory_utilization: 0.6}
  megatron:
    actor_rollout_ref.actor.megatron: {tensor_model_parallel_size: 2, grad_offload: true, optimizer_offload: true}

qwen25vl_7b: *dense_8b

qwen3vl_32b: &dense_32b
  any:
    trainer: {nnodes: 2, n_gpus_per_node: 8}
    actor_rollout_ref.rollout: {tensor_model_parallel_size: 4, gpu_memory_utilization: 0.6}
  fsdp2:
    actor_rollout_ref.actor.fsdp_config.optimizer_offload: true
  fsdp2 npu:
    trainer.nnodes: 4
  megatron:
    actor_rollout_ref.actor.megatron:
      {tensor_model_parallel_size: 8, pipeline_model_parallel_size: 2, grad_offload: true, optimizer_offload: true}
    actor_rollout_ref.ref.megatron.param_offload: true

qwen25vl_32b: *dense_32b

qwen25vl_72b:
  any:
    trainer: {nnodes: 8, n_gpus_per_node: 8}
    actor_rollout_ref.rollout: {tensor_model_parallel_size: 8, gpu_memory_utilization: 0.6}
  fsdp2:
    actor_rollout_ref.actor.fsdp_config.optimizer_offload: true
  megatron:
    actor_rollout_ref.actor.megatron:
      {tensor_model_parallel_size: 8, pipeline_model_parallel_size: 4, grad_offload: true, optimizer_offload: true}
    actor_rollout_ref.ref.megatron.param_offload: true

# Under FSDP2 this is verl's example without its Ulysses. Its offload is off, so the engine gets less than its limit.
qwen3vl_30b: &moe_30b
  any:
    trainer: {nnodes: 1, n_gpus_per_node: 8}
    actor_rollout_ref.rollout: {tensor_model_parallel_size: 4, gpu_memory_utilization: 0.6}
  npu:
    trainer.nnodes: 2
    actor_rollout_ref.rollout: {tensor_model_parallel_size: 8, gpu_memory_utilization: 0.8}
  fsdp2:
    actor_rollout_ref.actor.fsdp_config: {fsdp_size: 8, forward_prefetch: true}
    actor_rollout_ref.ref.fsdp_config: {param_offload: true, forward_prefetch: true}
  fsdp2 npu:
    actor_rollout_ref.actor.fsdp_config.fsdp_size: 16
  megatron:
    actor_rollout_ref.actor.megatron:
      {tensor_model_parallel_size: 4, expert_model_parallel_size: 8, param_offload: true, grad_offload: true}
    actor_rollout_ref.actor.optim.override_optimizer_config: &optimizer_on_host
      optimizer_cpu_offload: true
      optimizer_offload_fraction: 1
      overlap_cpu_optimizer_d2h_h2d: true
      use_precision_aware_optimizer: true
    actor_rollout_ref.ref.megatron.param_offload: true

# Under Megatron this is verl's example.
qwen3vl_235b: &moe_235b
  any:
    trainer: {nnodes: 8, n_gpus_per_node: 8}
    actor_rollout_ref.actor: {strategy: megatron, ppo_max_token_len_per_gpu: 4096}
    actor_rollout_ref.rollout: {tensor_model_parallel_size: 16, gpu_memory_utilization: 0.7}
  megatron:
    actor_rollout_ref.actor.megatron:
      tensor_model_parallel_size: 4
      pipeline_model_parallel_size: 8
      context_parallel_size: 2
      expert_model_parallel_size: 8
      expert_tensor_parallel_size: 1
      param_offload: true
      grad_offload: true
      optimizer_offload: true
    actor_rollout_ref.actor.optim.override_optimizer_config: *optimizer_on_host
    actor_rollout_ref.ref.megatron.param_offload: true
  fsdp2:
    trainer.nnodes: 16
    actor_rollout_ref.actor.fsdp_config.optimizer_offload: true
  fsdp2 npu:
    trainer.nnodes: 32

# The text-only models have the decoders of their Qwen3-VL siblings.
qwen3_4b: *dense_4b
qwen3_8b: *dense_8b
qwen3_32b: *dense_32b
qwen3_30b: *moe_30b
qwen3_235b: *moe_235b

qwen3_14b:
  <<: *dense_8b
  fsdp2:
    actor_rollout_ref.actor.fsdp_config.optimizer_offload: true
  megatron:
    actor_rollout_ref.actor.megatron: {tensor_model_parallel_size: 4, grad_offload: true, optimizer_offload: true}
    actor_rollout_ref.ref.megatron.param_offload: true

qwen35_4b: *dense_4b
qwen35_9b: *dense_8b
qwen35_27b: *dense_32b

qwen35_35b:
  any:
    trainer: {nnodes: 2, n_gpus_per_node: 8}
    actor_rollout_ref.rollout: {tensor_model_parallel_size: 4, gpu_memory_utilization: 0.6}
  fsdp2:
    actor_rollout_ref.actor.fsdp_config.optimizer_offload: true
    actor_rollout_ref.ref.fsdp_config.param_offload: true
  megatron:
    actor_rollout_ref.actor.megatron:
      tensor_model_parallel_size: 2
      expert_model_parallel_size: 8
      expert_tensor_parallel_size: 1
      param_offload: true
      grad_offload: true
    actor_rollout_ref.actor.optim.override_optimizer_config: *optimizer_on_host
    actor_rollout_ref.ref.megatron.param_offload: true

qwen35_122b:
  any:
    trainer: {nnodes: 8, n_gpus_per_node: 8}
    actor_rollout_ref.rollout: {tensor_model_parallel_size: 8, gpu_memory_utilization: 0.7}
  fsdp2:
    actor_rollout_ref.actor.fsdp_config.optimizer_offload: true
    actor_rollout_ref.ref.fsdp_config.param_offload: true
  fsdp2 npu:
    trainer.nnodes: 16
  megatron: &qwen35_pipeline
    actor_rollout_ref.actor.megatron:
      tensor_model_parallel_size: 2
      pipeline_model_parallel_size: 4
      expert_model_parallel_size: 16
      expert_tensor_parallel_size: 1
      param_offload: true
      grad_offload: true
      optimizer_offload: true
    actor_rollout_ref.actor.optim.override_optimizer_config: *optimizer_on_host
    actor_rollout_ref.ref.megatron.param_offload: true

# One layer has 6.6B weights, which FSDP2 gathers whole, so little else then fits on a device.
qwen35_397b:
  any:
    trainer: {nnodes: 16, n_gpus_per_node: 8}
    actor_rollout_ref.actor.strategy: megatron
    actor_rollout_ref.rollout: {tensor_model_parallel_size: 16, gpu_memory_utilization: 0.85}
  fsdp2:
    trainer.nnodes: 64
    actor_rollout_ref.actor.fsdp_config: {offload_policy: true, mixed_precision: {reduce_dtype: bf16}}
    actor_rollout_ref.ref.fsdp_config.param_offload: true
  fsdp2 npu:
    actor_rollout_ref.actor: {ppo_max_token_len_per_gpu: 1024, fsdp_config: {ulysses_sequence_parallel_size: 4}}
  megatron:
    <<: *qwen35_pipeline
    actor_rollout_ref.actor.megatron.expert_model_parallel_size: 32
