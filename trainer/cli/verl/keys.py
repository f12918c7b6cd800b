"""The keys of verl's config that the schema lacks: why each has no effect here, or what to use in its place.

Keys that only have another name here are in conf/aliases.py. The table is matched after those are applied.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

from conf.commands import command
from conf.layout_schema import DTYPES
from conf.schema import Config

_ROLES, _MODEL, _ROLLOUT = "actor_rollout_ref", "actor_rollout_ref.model", "actor_rollout_ref.rollout"
_ACTOR, _REF, _REWARD_MODEL = "actor_rollout_ref.actor", "actor_rollout_ref.ref", "reward.reward_model"
# Short names for the sections in which the table's keys repeat.
_SECTIONS = {
    "actor": (_ACTOR,),
    "ref": (_REF,),
    "rollout": (_ROLLOUT,),
    "ROLE": (_ACTOR, _REF, "critic", _REWARD_MODEL),
    "MODEL": (_MODEL, "critic.model"),
    "OPTIM": (f"{_ACTOR}.optim", "critic.optim"),
    "ENGINE": (_ROLLOUT, f"{_REWARD_MODEL}.rollout"),
    "FSDP": (f"{_ACTOR}.fsdp_config", f"{_REF}.fsdp_config", "critic.fsdp", f"{_REWARD_MODEL}.fsdp_config"),
    "MEGATRON": (f"{_ACTOR}.megatron", f"{_REF}.megatron", "critic.megatron", f"{_REWARD_MODEL}.megatron"),
    "REWARD": ("reward", _REWARD_MODEL),
}
_SECTIONS["BACKEND"] = _SECTIONS["ROLE"] + _SECTIONS["FSDP"] + _SECTIONS["MEGATRON"]
_OFF = (False, None)
_UNSET: tuple[Any, ...] = (None, "", {}, [])


@dataclass(frozen=True)
class VerlKeys:
    """Keys that have no effect for one reason. Some are accepted only at the values that leave the job as it is."""

    # Separated by spaces. `a.(b|c)` is two keys, `*` is any text, and a key stands for all keys under it too.
    names: str
    reason: str
    values: tuple[Any, ...] | None = None  # The accepted values, or None for any.
    instead: str = "Remove it."  # What a refusal advises.
    agrees: Callable[[str, Any, Config], bool] | None = None  # Whether a key's value agrees with the rest of the job.

    @property
    def pattern(self) -> str:
        """A regular expression for the keys."""
        keys = []
        for name in self.names.split():
            first, dot, rest = name.partition(".")
            keys += [section + dot + rest for section in _SECTIONS.get(first, (first,))]
        return "(" + "|".join(keys).replace(".", r"\.").replace("*", r"\w*") + r")(\..*)?"


def _section(key: str, config: Config) -> Any:
    return reduce(getattr, key.split(".")[:-1], config)


def _is_model_path(key: str, value: Any, config: Config) -> bool:
    model = config.critic_model if key.startswith("critic") else config.actor_rollout_ref.model
    return value is None or str(value).rstrip("/") == model.path.rstrip("/")


def _is_actors_dtype(_: str, value: Any, config: Config) -> bool:
    actor = config.actor_rollout_ref.actor
    dtype = actor.megatron.dtype if actor.strategy == "megatron" else actor.fsdp_config.mixed_precision.param_dtype
    return value == "auto" or DTYPES.get(str(value)) == DTYPES[dtype or "bf16"]


def _is_data_length(key: str, value: Any, config: Config) -> bool:
    return bool(value == getattr(config.data, f"max_{key.rpartition('.')[2]}"))


def _leaves_schedule(key: str, value: Any, config: Config) -> bool:
    optim = _section(key, config)
    has_ratio = key.endswith("_steps") and optim.lr_warmup_steps <= 0 and optim.lr_warmup_steps_ratio
    is_default = not value or (key.endswith("_steps") and value == config.trainer.total_training_steps)
    return is_default or (optim.lr_scheduler_type == "constant" and not has_ratio)


def _is_actors_factor(_: str, value: Any, config: Config) -> bool:
    return bool(value == config.actor_rollout_ref.actor.loss_scale_factor)


def _is_whole_checkpoint(_: str, value: Any, __: Config) -> bool:
    return isinstance(value, list) and {"model", "optimizer", "extra"} <= set(map(str, value))


# The first entry that matches applies, so a section's switch comes before the section.
_TABLE = (
    # Data
    VerlKeys("data.(return_full_prompt|return_raw_input_ids)", "rewards get the row itself, and engines its token ids"),
    VerlKeys("data.return_multi_modal_inputs", "the trainer always gets a row's images"),
    VerlKeys("data.image_patch_size", "the patch size is read from the model's processor"),
    VerlKeys("data.(use_shm|cache_dir)", "data files are read where they are"),
    VerlKeys("data.validation_shuffle", "every validation row is scored, in the files' order"),
    VerlKeys("data.seed", "trainer.seed orders the rows", (None,)),
    VerlKeys("data.(train|val)_max_samples", "all rows of a file are used", (-1, None), "For N rows, write FILE#N."),
    VerlKeys("data.audio_key", "audio is not read", ("audios", None)),
    VerlKeys("data.reward_fn_key", "the column data_source names a row's source", ("data_source",), "Rename yours."),
    VerlKeys("data.tokenizer", "the tokenizer is the model's", _UNSET),
    VerlKeys(
        "data.mm_processor_kwargs", "the processor takes only limits", _UNSET, "Set data.max_pixels or video_fps."
    ),
    VerlKeys(
        "data.(tool_config_path|function_tool_path)",
        "prompts are measured with the episodes' own tools",
        _UNSET,
        f"Set it under {_ROLLOUT}.multi_turn.",
    ),
    VerlKeys(
        "data.(custom_cls|datagen)",
        "there are no dataset classes",
        _UNSET,
        "Write the rows to a file, with data.prepare.path if that should be part of the job.",
    ),
    VerlKeys(
        "data.sampler",
        "there are no sampler classes",
        _UNSET,
        "For a fixed curriculum, sort the rows and set data.shuffle=false.",
    ),
    # Models
    VerlKeys("MODEL.external_lib", "no library is imported first", _UNSET, f"For a model, set {_MODEL}.family."),
    VerlKeys(
        "MODEL.(hf_config_path|tokenizer_path)",
        "the config and the tokenizer come from the model's folder",
        instead="Copy the files into that folder.",
        agrees=_is_model_path,
    ),
    VerlKeys(
        f"MODEL.override_config.model_config {_REWARD_MODEL}.override_config",
        "the model is built from its config.json",
        _UNSET,
        "Edit that file in a copy of the folder.",
    ),
    VerlKeys("MODEL.torch_dtype", "the backend's section sets the dtypes, as it does in verl", ("bfloat16", "auto")),
    VerlKeys("MODEL.override_config.moe_config.freeze_moe_router", "routers train with their layers", _OFF),
    VerlKeys("MODEL.(enable_activation_offload|tiled_mlp)", "memory for activations is saved by recomputing layers"),
    VerlKeys("MODEL.fused_kernel_options ROLE.use_fused_kernels", "logits are always computed in chunks"),
    VerlKeys("BACKEND.entropy_from_logits_(chunk_size|with_chunking)", "logits are always computed in chunks"),
    VerlKeys("MODEL.mtp.enable ENGINE.mtp.enable", "there is no multi-token prediction", _OFF),
    VerlKeys("MODEL.mtp ENGINE.mtp", "there is no multi-token prediction"),
    VerlKeys("MODEL.lora.type", "adapters are plain LoRA", ("lora",), "Choose their layers with target_modules."),
    VerlKeys("MODEL.(|lora.)target_parameters", "adapters go on linear layers", _UNSET, "Set target_modules."),
    VerlKeys("MODEL.lora.dropout", "dropout is always off", (0,)),
    VerlKeys("MODEL.lora.lora_B_init_method", "an adapter's second matrix starts at zero", ("zero",)),
    VerlKeys("MODEL.lora.(dropout_position|a2a_experimental|dtype)", "adapters are PEFT's, in the model's dtypes"),
    VerlKeys("MODEL.lora.freeze_*", "under LoRA, every weight but the adapters is frozen", (True,)),
    VerlKeys("critic.model.lora.merge", "the critic's weights go to no engine"),
    VerlKeys(
        "critic.model.(enable_gradient_checkpointing|use_fused_kernels|use_liger|use_shm|trust_remote_code)",
        "the critic is loaded and computed as the actor is",
    ),
    VerlKeys("critic.model.custom_chat_template", "the critic reads the actor's tokens"),
    # Batches and losses
    VerlKeys("trainer.balance_batch", "ranks are always balanced, which does not change the result"),
    VerlKeys(
        "BACKEND.(use_remove_padding|pad_to_length*|pad_bshd_to_minibatch_max) critic.model.use_remove_padding",
        "sequences are always packed without padding",
    ),
    VerlKeys(
        "ROLE.(|ppo_|log_prob_|forward_)micro_batch_size rollout.log_prob_micro_batch_size",
        "micro-batches are sized for each rank, by tokens or by the key that ends in _per_gpu",
    ),
    VerlKeys("critic.forward_*_per_gpu", "the critic's passes are all sized by its ppo_ keys"),
    VerlKeys("ROLE.rollout_n", "every role reads the group's size from rollout.n"),
    VerlKeys("actor.use_prefix_grouper", f"{_MODEL}.share_prefix, which is on, computes a group's prompt once"),
    VerlKeys("actor.calculate_entropy", "the entropy is always computed and logged"),
    VerlKeys("actor.calculate_sum_pi_squared", "there is no optimal token baseline", _OFF, "The nearest is opo."),
    VerlKeys("actor.policy_loss.dro_beta", "there is no dro loss", _UNSET, "Give loss_mode a function of your own."),
    VerlKeys("critic.loss_scale_factor", "the critic has the actor's value", None, "Set that.", _is_actors_factor),
    VerlKeys(
        "distillation.distillation_loss.(use_chunked_topk|chunked_topk_chunk_size)",
        "logits are always computed in chunks",
    ),
    VerlKeys(
        "actor.use_rollout_log_probs",
        "algorithm.rollout_correction.bypass_mode says whether the engine's log-probs are the old ones",
        instead="Set that key.",
        agrees=lambda _, value, config: bool(value) == config.algorithm.rollout_correction.bypass_mode,
    ),
    VerlKeys(
        "critic.enable",
        "there is a critic exactly when algorithm.adv_estimator is gae",
        agrees=lambda _, value, config: value in (None, config.algorithm.adv_estimator == "gae"),
    ),
    VerlKeys("algorithm.use_pf_ppo", "responses are not resampled by their scores", _OFF),
    VerlKeys("algorithm.pf_ppo", "responses are not resampled by their scores"),
    VerlKeys("algorithm.filter_groups.max_inflight_gen_batches", "the filter draws one round at a time"),
    VerlKeys(
        "algorithm.rollout_correction.(rollout_rs_threshold_lower|rollout_token_veto_threshold)",
        "rollout_rs_threshold holds every bound",
        _UNSET,
        "Give it a range, such as 0.5_2.",
    ),
    # The optimizer
    VerlKeys("OPTIM.optimizer", "the optimizer is always AdamW", ("AdamW", "adamw", "adam", "Adam")),
    VerlKeys("OPTIM.optimizer_impl", "the optimizer is PyTorch's, or Megatron's", ("torch.optim",)),
    VerlKeys("OPTIM.(muon_*|use_layer_wise_distributed_optimizer)", "the optimizer is always AdamW"),
    VerlKeys("OPTIM.(exp_avg|exp_avg_sq|main_grads)_dtype", "gradients and moments keep their dtype", ("fp32",)),
    VerlKeys("OPTIM.use_precision_aware_optimizer", "it is off", _OFF, "Set it under override_optimizer_config."),
    VerlKeys("OPTIM.total_training_steps", "the schedule spans the run, as verl makes it"),
    VerlKeys("OPTIM.use_checkpoint_opt_param_scheduler", "a resumed run has the command's schedule", _OFF),
    VerlKeys("OPTIM.lr_warmup_init", "a warm-up starts at 0", (0,)),
    VerlKeys("OPTIM.zero_indexed_step", "the schedule counts steps from 0", (True,)),
    VerlKeys("OPTIM.num_cycles", "a cosine schedule falls once", (0.5,)),
    VerlKeys("OPTIM.(weight_decay_incr_style|lr_wsd_decay_*)", "weight decay is constant, and no schedule is WSD"),
    VerlKeys("OPTIM.lr_decay_steps", "a schedule spans the whole run", agrees=_leaves_schedule),
    VerlKeys("OPTIM.min_lr", "a decay ends at min_lr_ratio", None, "Set that to min_lr / lr.", _leaves_schedule),
    # Training backends
    VerlKeys("FSDP.strategy", "the role's own strategy chooses the backend", ("fsdp", "fsdp2")),
    VerlKeys("MEGATRON.strategy", "the role's own strategy chooses the backend", ("megatron",)),
    VerlKeys("FSDP.(use_orig_params|wrap_policy)", "FSDP2 shards each layer, and keeps the parameters' names"),
    VerlKeys("FSDP.mixed_precision.buffer_dtype", "buffers keep their own dtype"),
    VerlKeys("FSDP.turbo_config ROLE.(veomni|torchtitan|mindspeed)", "the backends are FSDP2 and Megatron"),
    VerlKeys("MEGATRON.use_megatron_fsdp", "Megatron shards only the optimizer", _OFF, "Use strategy=fsdp2."),
    VerlKeys("BACKEND.forward_only", "the role says whether a model trains"),
    VerlKeys("BACKEND.(seed|data_loader_seed)", "trainer.seed seeds the whole job", (42, None), "Set that key."),
    VerlKeys("BACKEND.qat.enable ENGINE.qat.enable", "there is no quantisation-aware training", _OFF),
    VerlKeys("BACKEND.qat ENGINE.qat", "there is no quantisation-aware training"),
    VerlKeys("ROLE.load_weight", "pretrained weights are always loaded", (True,)),
    VerlKeys(
        "MEGATRON.use_dist_checkpointing",
        "weights are read from the Hugging Face folder in model.path",
        _OFF,
        "Remove it if dist_checkpointing_path was converted from that folder, and otherwise export it to one.",
    ),
    VerlKeys(
        "MEGATRON.(dist_checkpointing_*|vanilla_mbridge) ROLE.checkpoint.mbridge_config",
        "weights are read from the Hugging Face folder in model.path",
    ),
    VerlKeys("MEGATRON.override_mcore_model_config", "the model is built from its config.json", _UNSET),
    VerlKeys("MEGATRON.virtual_pipeline_model_parallel_size", "stages are not interleaved, which costs only speed"),
    VerlKeys("MEGATRON.(dynamic_context_parallel|max_seqlen_per_dp_cp_rank)", "context_parallel_size always applies"),
    VerlKeys(
        "MEGATRON.override_transformer_config.(use_flash_attn|masked_softmax_fusion|persist_layer_norm|use_fused_*"
        "|deallocate_pipeline_outputs|moe_shared_expert_overlap|cross_entropy_loss_fusion|moe_router_fusion)",
        "it chooses a kernel or a buffer of Megatron's, and LookOnce makes that choice",
    ),
    VerlKeys(
        "MEGATRON.override_transformer_config.moe_aux_loss_coeff",
        "the load-balancing loss is off, as in verl unless moe_router_load_balancing_type is set",
    ),
    VerlKeys("BACKEND.router_replay.(record|replay)_file", "the experts that are replayed stay in memory", _UNSET),
    VerlKeys("BACKEND.router_replay.mode", "only the actor replays experts", ("disabled",)),
    VerlKeys(f"{_REWARD_MODEL}.megatron", "a scalar-head model is sharded by FSDP2, or not at all"),
    VerlKeys(
        f"{_ROLES}.nccl_timeout ROLE.nccl_timeout trainer.ray_wait_register_center_timeout",
        "a run ends after trainer.phase_timeout_s or startup_timeout_s without progress",
    ),
    # Engines
    VerlKeys("rollout.dtype", "the engine has the actor's dtype", None, "Set the actor's.", _is_actors_dtype),
    VerlKeys(
        "rollout.(prompt|response)_length",
        "data.max_prompt_length and data.max_response_length are the limits",
        instead="Set those.",
        agrees=_is_data_length,
    ),
    VerlKeys("rollout.do_sample", "training responses are always sampled", (True,), "For greedy ones, set top_k=1."),
    VerlKeys("rollout.logprobs_mode", "log-probs are those that the tokens were drawn with", ("processed_logprobs",)),
    VerlKeys("rollout.quantization ENGINE.quantization_config_file", "the engine has the actor's weights", _UNSET),
    VerlKeys("ENGINE.full_determinism", "the actor's key decides", _OFF, "Set it in the actor's backend section."),
    VerlKeys("rollout.pipeline_model_parallel_size", "a replica has all layers", (1,), "Raise the tensor size."),
    VerlKeys("ENGINE.disaggregation.enabled", "each replica both prefills and decodes", _OFF),
    VerlKeys("ENGINE.disaggregation", "each replica both prefills and decodes"),
    VerlKeys("ENGINE.multi_stage_wake_up", "an engine always wakes its weights first, and then its cache"),
    VerlKeys("rollout.enable_sleep_mode", "free_cache_engine says whether the engine sleeps"),
    VerlKeys("rollout.(skip_tokenizer_init|limit_images)", "the engine is given token ids and processed images"),
    VerlKeys(
        "rollout.engine_kwargs.vllm.disable_mm_preprocessor_cache", "the engine is given token ids and processed images"
    ),
    VerlKeys("rollout.sglang_engine_mode", "the job starts its own engines", ("local",)),
    VerlKeys("rollout.checkpoint_manager_class", "weights go to the engine by LookOnce's own transfer", _UNSET),
    VerlKeys(
        "ENGINE.(engine_kwargs.trtllm|moe_tensor_parallel_size)", "the engines are vLLM, SGLang and the native one"
    ),
    VerlKeys("rollout.(scheduling_policy|router_config_path|server)", "the driver hands out the requests"),
    VerlKeys("rollout.over_sample_rate", "no request is aborted by count, nor is one in current verl"),
    VerlKeys(
        "rollout.checkpoint_engine.(backend|custom_backend_module|engine_kwargs) rollout.layer_name_map",
        "weights go to the engine whole, by LookOnce's own transfer",
    ),
    VerlKeys(
        "rollout.agent.(agent_loop_*|custom_async_server) rollout.multi_turn.interaction_config_path",
        "there are no agent loops or interactions of your own",
        _UNSET,
        f"Write an environment, and name it in {_ROLLOUT}.multi_turn.environment.",
    ),
    VerlKeys("rollout.multi_turn.num_repeat_rollouts", "rollout.n is the size of a group", _UNSET),
    VerlKeys("skip.*.enable rollout.skip_rollout", "responses are never read from a dump", _OFF),
    VerlKeys("skip rollout.skip_dump_dir", "responses are never read from a dump"),
    # Rewards
    VerlKeys(
        "REWARD.sandbox_fusion.url sandbox_fusion.url",
        "no built-in reward runs code",
        _UNSET,
        "Call the sandbox from a function in reward.custom_reward_function.path.",
    ),
    VerlKeys("REWARD.sandbox_fusion sandbox_fusion", "no built-in reward runs code"),
    VerlKeys(
        f"reward.reward_manager.(source|module.path) {_REWARD_MODEL}.reward_loop_(source|module_path)",
        "there are no reward managers of your own",
        ("register", None),
        "A function in reward.custom_reward_function.path may take a whole batch.",
    ),
    VerlKeys(
        f"reward.reward_manager.module.name {_REWARD_MODEL}.reward_loop_class_name",
        "there are no reward managers of your own",
    ),
    # The loop, checkpoints and monitoring
    VerlKeys(
        "trainer.(use_v1|use_legacy_worker_impl) trainer.v1.sync", "there is one trainer, with one kind of worker"
    ),
    VerlKeys("transfer_queue", "samples travel through Ray's object store"),
    VerlKeys(
        "trainer.v1.sampler.(custom_sampler|sampler_kwargs)",
        "groups train oldest first",
        _UNSET,
        "Limit their age with trainer.v1.sampler.max_off_policy_threshold.",
    ),
    VerlKeys("trainer.v1.sampler.sync_refill_failed_groups", "a failed group is not replaced", _OFF),
    VerlKeys(
        "trainer.v1.separate_async.hybrid_rollout async_training.(use_dynamic_resource_scheduling|dynamic_schedule_*"
        "|use_trainer_do_validate)",
        "with a pool for the engine, the trainer's devices never generate",
    ),
    VerlKeys("async_training.concurrent_samples_per_replica", "rollout.max_num_seqs limits a replica's responses"),
    VerlKeys(
        "rollout.standalone_gpu_memory_utilization", "there is one fraction", _UNSET, "Use gpu_memory_utilization."
    ),
    VerlKeys(
        "ROLE.checkpoint.load_contents",
        "a run resumes from the whole checkpoint",
        instead=f"To take only the weights, export them with `{command('export')}` and set {_MODEL}.path.",
        agrees=_is_whole_checkpoint,
    ),
    VerlKeys(
        "ROLE.checkpoint.(save_contents|async_save|strict) MEGATRON.(dist_ckpt|distrib)_optim_fully_reshardable*",
        f"a checkpoint has one form, with all that resuming needs; `{command('export')}` makes a model of it",
    ),
    VerlKeys(
        "trainer.default_hdfs_dir", "checkpoints go to trainer.default_local_dir", _UNSET, "Mount the store there."
    ),
    VerlKeys("trainer.checkpoint_callback_class", "nothing is called after a checkpoint", _UNSET),
    VerlKeys("trainer.del_local_ckpt_after_load", "only trainer.max_actor_ckpt_to_keep removes checkpoints"),
    VerlKeys("trainer.esi_redundant_time", "no checkpoint is timed by an instance's expiry", (0,), "Set save_freq."),
    VerlKeys("global_profiler.finish_hook_cmd", "no command runs after profiling", _UNSET),
    VerlKeys(
        "ROLE.profile(|r) ENGINE.profiler trainer.npu_profile ray_kwargs.timeline_json_file global_profiler.(save_path"
        "|global_tool_config|profile_continuous_steps|relocate_results|finish_hook_*)",
        "global_profiler.steps traces each rank with PyTorch's profiler, into the run folder",
    ),
    VerlKeys(
        "rollout.(disable_log_stats|prometheus|trace|moe_load_balance_metrics_interval)",
        "the engine exports no statistics or traces; trainer.rollout_data_dir keeps its responses",
    ),
)
_PATTERNS = [(keys.pattern, keys) for keys in _TABLE]


def entry_for(key: str) -> VerlKeys | None:
    """Returns the table's entry for a key, whose aliases must be resolved."""
    return next((keys for pattern, keys in _PATTERNS if re.fullmatch(pattern, key)), None)
