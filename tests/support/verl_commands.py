"""Commands of the kinds that verl's examples have, put together from the blocks that those scripts repeat."""

from tests.support.runs import ACTOR, MODEL, ROLLOUT

REF = "actor_rollout_ref.ref"


def under(section, words):
    return [f"{'+' * word.startswith('+')}{section}.{word.lstrip('+')}" for word in words.split()]


COMMON = [
    *under("data", "train_files=/absent/train.parquet val_files=['/absent/test.parquet'] train_batch_size=512"),
    *under("data", "max_prompt_length=1024 max_response_length=2048 filter_overlong_prompts=True truncation=left"),
    *under(MODEL, "path=Qwen/Qwen3-VL-8B-Instruct use_remove_padding=True enable_gradient_checkpointing=True"),
    *under(ACTOR, "optim.lr=1e-6 ppo_mini_batch_size=128 use_dynamic_bsz=True entropy_coeff=0"),
    *under(ROLLOUT, "name=vllm tensor_model_parallel_size=2 gpu_memory_utilization=0.6"),
    *under("trainer", 'balance_batch=True logger=["console","file"] n_gpus_per_node=8 nnodes=1 total_epochs=15'),
    "ray_kwargs.ray_init.runtime_env.py_executable=uv -v run --frozen --all-packages --extra vllm --extra fsdp",
]
GRPO = [*COMMON, "algorithm.adv_estimator=grpo", f"{ROLLOUT}.n=5", f"{ACTOR}.use_kl_loss=True"]
PPO = [
    *COMMON,
    *under("critic", "optim.lr=1e-5 model.use_remove_padding=True model.enable_gradient_checkpointing=True"),
    *under("critic", "model.fsdp_config.param_offload=False forward_max_token_len_per_gpu=98304 enable=True"),
]
MEGATRON = [
    *under(f"{ACTOR}.megatron", "tensor_model_parallel_size=2 pipeline_model_parallel_size=2 vanilla_mbridge=True"),
    *under(f"{ACTOR}.megatron", "virtual_pipeline_model_parallel_size=2 use_dist_checkpointing=False seed=42"),
    *under(f"{ACTOR}.megatron.override_transformer_config", "+persist_layer_norm=True +recompute_method=uniform"),
    "actor_rollout_ref.nccl_timeout=7200",
]
EXPERTS = [f"{MODEL}.path=Qwen/Qwen3-VL-30B-A3B-Instruct", f"{ROLLOUT}.expert_parallel_size=8"]
STREAMED = [
    *under("data", "train_batch_size=0 gen_batch_size=1"),
    *under("async_training", "trigger_parameter_sync_step=4 require_batches=2 staleness_threshold=0.5"),
    *under("rollout", "nnodes=2 n_gpus_per_node=4 total_rollout_steps=51200"),
    *under(f"{ACTOR}.optim", "lr_warmup_steps=10 lr_decay_steps=51200"),
]
MODE, BYPASS = "trainer.v1.trainer_mode", "algorithm.rollout_correction.bypass_mode"

# Maps a name to the arguments, and to the values that show which job they became.
COMMANDS = {
    "grpo": (GRPO, {f"{ROLLOUT}.n": 5, "reward.functions": ["auto"], "data.train_batch_size": 512}),
    "ppo": (
        ["--config-name", "ppo_trainer", *PPO],
        {"algorithm.adv_estimator": "gae", f"{ROLLOUT}.n": 1, "reward.functions": ["data_source"]},
    ),
    "own reward": (
        ["--config-name=ppo_trainer", *GRPO, "custom_reward_function.path=/absent/mine.py"],
        {"reward.custom_reward_function.path": "/absent/mine.py"},
    ),
    "reward model": (
        ["-cn", "ppo_trainer", *PPO, *under("reward_model", "enable=True model.path=/absent/rm micro_batch_size=64")],
        {"reward.functions": ["reward_model"], "reward.reward_model.model_path": "/absent/rm"},
    ),
    "megatron by config": (
        ["--config-path=./config", "--config-name=ppo_megatron_trainer.yaml", *GRPO, *MEGATRON],
        {f"{ACTOR}.strategy": "megatron", f"{ACTOR}.megatron.pipeline_model_parallel_size": 2},
    ),
    "megatron by group": (["model_engine=megatron", *GRPO, *MEGATRON], {f"{ACTOR}.strategy": "megatron"}),
    "fsdp by group": (
        ["model_engine=dp", *GRPO, *under(f"{ACTOR}.fsdp_config", "strategy=fsdp use_orig_params=True")],
        {f"{ACTOR}.strategy": "fsdp2"},
    ),
    "experts in vllm": ([*GRPO, *EXPERTS, f"{ROLLOUT}.data_parallel_size=4"], {f"{ROLLOUT}.expert_parallel_size": 8}),
    "sglang": (
        [*GRPO, *under(ROLLOUT, "name=sglang multi_stage_wake_up=True over_sample_rate=0.1 +enable_sleep_mode=False")],
        {f"{ROLLOUT}.name": "sglang", f"{ROLLOUT}.free_cache_engine": False},
    ),
    "vllm's own arguments": (
        [*GRPO, *under(f"{ROLLOUT}.engine_kwargs.vllm", "+disable_mm_preprocessor_cache=True +max_model_len=4096")],
        {f"{ROLLOUT}.max_model_len": 4096, f"{ROLLOUT}.engine_kwargs.vllm.disable_mm_preprocessor_cache": None},
    ),
    "repeated lengths and dtype": (
        [*GRPO, *under(ROLLOUT, "prompt_length=1024 response_length=2048 dtype=bfloat16"), "data.seed=7"],
        {"trainer.seed": 7},
    ),
    "lora": (
        [*GRPO, *under(MODEL, "lora_rank=4 lora_alpha=8 use_shm=True"), f"{ACTOR}.ppo_micro_batch_size=64"],
        {f"{MODEL}.lora_rank": 4, f"{ACTOR}.ppo_micro_batch_size_per_gpu": None},
    ),
    "lora under megatron": (
        ["--config-name=ppo_megatron_trainer", *GRPO, *under(f"{MODEL}.lora", "rank=4 type=lora dropout=0.0")],
        {f"{MODEL}.lora_rank": 4, f"{MODEL}.lora_alpha": 32},
    ),
    "dapo": (
        [
            *GRPO,
            *under(ACTOR, "clip_ratio_high=0.28 clip_ratio_c=10.0 checkpoint.save_contents=['model','hf_model']"),
            *under("reward_model", "reward_manager=dapo overlong_buffer.enable=True overlong_buffer.len=4"),
            f"+{MODEL}.override_config.max_position_embeddings=32768",
        ],
        {"reward.reward_kwargs.overlong_buffer_cfg.len": 4, f"{MODEL}.override_config.max_position_embeddings": 32768},
    ),
    "gmpo": ([*GRPO, f"{ACTOR}.policy_loss.loss_mode=geo_mean"], {f"{ACTOR}.policy_loss.loss_mode": "geo_mean"}),
    "sapo": ([*GRPO, *under(f"{ACTOR}.policy_loss", "loss_mode=sapo +tau_neg=1.1")], {f"{ACTOR}.tau_neg": 1.1}),
    "sampled validation": (
        [*GRPO, f"{ROLLOUT}.val_kwargs.temperature=0.7"],
        {f"{ROLLOUT}.val_kwargs.do_sample": True},
    ),
    "validation without a temperature": (
        ["--config-name=ppo_trainer", *GRPO, f"{ROLLOUT}.val_kwargs.do_sample=True"],
        {f"{ROLLOUT}.val_kwargs.temperature": 0},
    ),
    "profiled": (
        [
            *GRPO,
            *under("global_profiler", "tool=npu steps=[2] save_path=/absent"),
            *under(f"{REF}.profiler", "enable=True ranks=[1,2] tool_config.npu.contents=[npu,cpu]"),
        ],
        {"global_profiler.steps": [2]},
    ),
    "one step off": (
        ["--config-name=one_step_off_ppo_trainer", *GRPO, "rollout.n_gpus_per_node=2"],
        {MODE: "separate_async", BYPASS: True, f"{ROLLOUT}.n_gpus_per_node": 2, f"{ROLLOUT}.nnodes": 1},
    ),
    "one step off, corrected": (
        ["--config-name=one_step_off_ppo_megatron_trainer", *GRPO, "rollout_correction=token_is"],
        {MODE: "separate_async", BYPASS: False, f"{ACTOR}.strategy": "megatron"},
    ),
    "fully async": (
        [*GRPO, *STREAMED, "rollout.test_freq=20"],
        {
            "data.train_batch_size": 1024,
            "data.gen_batch_size": None,
            "trainer.total_training_steps": 50,
            "trainer.test_freq": 20,
            f"{ACTOR}.optim.lr_warmup_steps": 3,
            "trainer.v1.separate_async.num_warmup_batches": 1,
            "actor_rollout_ref.hybrid_engine": False,
            f"{ROLLOUT}.nnodes": 2,
            BYPASS: True,
        },
    ),
    "fully async, never interrupted": (
        [*GRPO, *STREAMED, "async_training.partial_rollout=False"],
        {MODE: "separate_async", "trainer.v1.separate_async.num_warmup_batches": None},
    ),
    "fully async, never stale": ([*GRPO, *STREAMED, "async_training.staleness_threshold=0"], {MODE: "sync"}),
    "fully async, with an old pass": (
        [
            *GRPO,
            *STREAMED,
            "async_training.compute_prox_log_prob=True",
            "algorithm.rollout_correction.rollout_is=token",
        ],
        {BYPASS: False},
    ),
}
