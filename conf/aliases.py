"""Other spellings of config keys."""

# Maps other spellings that verl or Hydra users type to the real keys. An alias also matches as a prefix.
ALIASES = {
    "custom_reward_function": "reward.custom_reward_function",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "reward_model.reward_kwargs": "reward.reward_kwargs",
    "reward_model.max_concurrent": "reward.max_concurrent",
    "reward_model.timeout": "reward.timeout_s",
    "reward.timeout": "reward.timeout_s",
    "hydra.run.dir": "trainer.default_local_dir",
    "hydra.sweep.dir": "trainer.default_local_dir",
    "critic.optim.grad_clip": "critic.optim.clip_grad",
    "actor_rollout_ref.actor.optim.grad_clip": "actor_rollout_ref.actor.optim.clip_grad",
    "critic.grad_clip": "critic.optim.clip_grad",
    "actor_rollout_ref.actor.grad_clip": "actor_rollout_ref.actor.optim.clip_grad",
    "actor_rollout_ref.actor.optim.warmup_style": "actor_rollout_ref.actor.optim.lr_scheduler_type",
    "actor_rollout_ref.actor.optim.lr_decay_style": "actor_rollout_ref.actor.optim.lr_scheduler_type",
    "critic.optim.warmup_style": "critic.optim.lr_scheduler_type",
    "data.mm_processor_kwargs.max_pixels": "data.max_pixels",
    "data.mm_processor_kwargs.min_pixels": "data.min_pixels",
    "data.override_chat_template": "actor_rollout_ref.model.custom_chat_template",
    "rollout.nnodes": "actor_rollout_ref.rollout.nnodes",
    "rollout.n_gpus_per_node": "actor_rollout_ref.rollout.n_gpus_per_node",
    "actor_rollout_ref.model.lora.merge": "actor_rollout_ref.rollout.merge_lora",
    "actor_rollout_ref.actor.megatron.router_replay": "actor_rollout_ref.actor.router_replay",
    "actor_rollout_ref.actor.model_engine": "actor_rollout_ref.actor.strategy",
    "actor_rollout_ref.actor.policy_loss.tau_pos": "actor_rollout_ref.actor.tau_pos",
    "actor_rollout_ref.actor.policy_loss.tau_neg": "actor_rollout_ref.actor.tau_neg",
    "actor_rollout_ref.rollout.engine_kwargs.vllm.max_model_len": "actor_rollout_ref.rollout.max_model_len",
    "actor_rollout_ref.rollout.update_weights_bucket_megabytes": (
        "actor_rollout_ref.rollout.checkpoint_engine.update_weights_bucket_megabytes"
    ),
    "critic.optim.lr_decay_style": "critic.optim.lr_scheduler_type",
    "reward_manager": "reward.reward_manager",
    "reward_model.overlong_buffer": "reward.reward_kwargs.overlong_buffer_cfg",
    "critic.model.fsdp_config": "critic.fsdp",
    "critic.fsdp_config": "critic.fsdp",
    # Aliases apply in order, so any other key of the older `reward_model` section must come before these.
    "reward_model.num_workers": "reward.num_workers",
    "reward_model.model.path": "reward.reward_model.model_path",
    "reward_model.model": "reward.reward_model",
    "reward_model": "reward.reward_model",
}
for _model in ("actor_rollout_ref.model", "critic.model"):  # Under Megatron, verl has its LoRA keys in a section.
    ALIASES |= {f"{_model}.lora.{_name}": f"{_model}.lora_{_name}" for _name in ("rank", "alpha", "adapter_path")}
    ALIASES[f"{_model}.override_config.model_config.max_position_embeddings"] = (
        f"{_model}.override_config.max_position_embeddings"
    )
    for _name in ("target_modules", "exclude_modules", "lora_A_init_method"):
        ALIASES[f"{_model}.lora.{_name}"] = f"{_model}.{_name}"
for _role, _section in (
    ("actor_rollout_ref.actor", "fsdp_config"),
    ("actor_rollout_ref.ref", "fsdp_config"),
    ("critic", "fsdp"),
    ("reward.reward_model", "fsdp_config"),
):
    ALIASES[f"{_role}.{_section}.dtype"] = f"{_role}.{_section}.mixed_precision.param_dtype"
    ALIASES[f"{_role}.use_torch_compile"] = f"{_role}.{_section}.use_torch_compile"
    for _name in ("ulysses_sequence_parallel_size", "entropy_checkpointing", "entropy_from_logits_with_chunking"):
        ALIASES[f"{_role}.{_name}"] = f"{_role}.{_section}.{_name}"
