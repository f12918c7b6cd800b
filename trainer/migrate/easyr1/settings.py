"""Translates EasyR1's keys and the defaults of its dataclasses. Its batches and steps are counted as LookOnce's are."""

from typing import Any

from trainer.migrate.easyr1.prompts import format_prompt
from trainer.migrate.migration import ACTOR, FSDP, MODEL, REF, ROLLOUT, VALIDATION, Migration, Rules

_ESTIMATORS = {name: name for name in ("grpo", "gae", "reinforce_plus_plus", "remax", "rloo", "grpo_passk")}
_LOSSES = {"default": "vanilla", "gspo": "gspo", "gspo_token": "gspo", "cispo": "cispo", "sapo": "sapo"}
_AGGREGATIONS = {"token": "token-mean", "seq": "seq-mean-token-mean"}
_DTYPES = {"fp32": "fp32", "float32": "fp32", "bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16"}
_TUNING = "*.micro_batch_size_per_device_for_* worker.rollout.gpu_memory_utilization *.max_num_batched_tokens"
_RULES = Rules(
    fixed={
        "worker.hybrid_engine worker.reward.skip_special_tokens": "true",
        "worker.actor.strategy worker.ref.strategy worker.critic.strategy": "fsdp",
        "worker.rollout.name": "vllm",
        "worker.rollout.dtype": "bf16 bfloat16",
        "worker.reward.reward_type": "batch sequential function",
    },
    refused={
        "trainer.load_checkpoint_path": "merge that checkpoint with EasyR1's model_merger.py, and name it as the model",
        "worker.*.model.override_config.*": "change the model's config.json instead",
    },
    dropped={
        "data.image_dir": "pictures are looked for beside the data file, and then in the working folder",
        "data.filter_overlong_prompts_workers": "lengths come from image headers, and are cached",
        "worker.*.padding_free": "rows are always packed without padding",
        "worker.*.model.trust_remote_code": "a model's own code is never run",
        "worker.*.fsdp.enable_rank0_init worker.*.fsdp.use_orig_params worker.*.fsdp.mp_buffer_dtype "
        "worker.ref.fsdp.* worker.ref.offload.* worker.*.use_torch_compile": "it only tunes how the model is held",
        "worker.*.micro_batch_size_per_device_for_*": "micro-batches are sized by tokens, as the plan chooses",
        "worker.rollout.limit_images": "the rows decide it",
        "worker.rollout.enable_chunked_prefill worker.rollout.disable_log_stats "
        "worker.rollout.disable_tqdm": "it only tunes vLLM",
        "worker.reward.num_cpus": "reward.num_workers sets how many processes score",
        "trainer.save_model_only": "a checkpoint can always be resumed, and final/ has only the model",
    },
)


def convert(job: Migration, values: dict[str, Any]) -> None:
    """Adds a job's overrides, notes and problems to the migration. `values` has each key's value with its type."""
    job.drop_if_computed(_TUNING)
    job.set_model("worker.actor.model.model_path")
    _data(job, values)
    _model(job)
    _rollout(job)
    _reward(job, values)
    _loss(job)
    _kl(job)
    _filter(job)
    job.overrides["strategy"] = "fsdp2"
    _training(job, "worker.actor", ACTOR, FSDP)
    _critic(job)
    _trainer(job)
    job.apply(_RULES)


def _data(job: Migration, values: dict[str, Any]) -> None:
    same = {
        "train_files": None,
        "val_files": None,
        "prompt_key": "prompt",
        "answer_key": "answer",
        "image_key": "images",
        "video_key": "videos",
        "video_fps": 2.0,
        "max_prompt_length": 512,
        "max_response_length": 512,
        "system_prompt": None,
        "shuffle": True,
        "min_pixels": 262_144,
        "max_pixels": 4_194_304,
        "filter_overlong_prompts": True,
    }
    job.copy({f"data.{name}": (f"data.{name}", default) for name, default in same.items()})
    # An explicit null means no limit, where an absent key has the default.
    job.overrides |= {key: None for key in ("data.min_pixels", "data.max_pixels") if values.get(key, 0) is None}
    job.copy({"data.rollout_batch_size": ("data.train_batch_size", 512), "data.seed": ("trainer.seed", 1)})
    if (size := job.number("data.val_batch_size", -1)) > 0:
        job.overrides["data.val_batch_size"] = int(size)
    if template := job.text("data.override_chat_template"):
        job.overrides[f"{MODEL}.custom_chat_template"] = template if "{" in template else job.locate(template)
    format_prompt(job)


def _model(job: Migration) -> None:
    model = "worker.actor.model"
    if job.text(f"{model}.tokenizer_path") not in (None, job.overrides.get(f"{MODEL}.path")):
        job.refuse(f"{model}.tokenizer_path", "can be carried over only if it is the model's own folder")
    job.overrides[f"{MODEL}.freeze"] = ["vision", "aligner"] if job.switch(f"{model}.freeze_vision_tower") else []
    job.copy({f"{model}.enable_gradient_checkpointing": (f"{MODEL}.enable_gradient_checkpointing", True)})
    if not job.number(f"{model}.lora.rank", 0):
        job.drop({f"{model}.lora.*": "the rank is 0, so all weights train"})
        return
    job.copy({f"{model}.lora.rank": (f"{MODEL}.lora_rank", None), f"{model}.lora.alpha": (f"{MODEL}.lora_alpha", 64)})
    for name, default in (("target_modules", "all-linear"), ("exclude_modules", None)):
        if layers := job.text(f"{model}.lora.{name}") or default:
            # EasyR1 splits a list of names at commas. Other text is a regular expression.
            is_list = "," in layers or layers.isidentifier()
            job.overrides[f"{MODEL}.{name}"] = [part.strip() for part in layers.split(",")] if is_list else layers


def _rollout(job: Migration) -> None:
    job.overrides["rollout"] = "vllm"
    for name, default in (("n", 1), ("temperature", 1.0), ("top_p", 1.0), ("top_k", -1)):
        job.copy({f"worker.rollout.{name}": (f"{ROLLOUT}.{name}", default)})
        # Validation samples as training does, but for what the config overrides.
        inherited = job.overrides[f"{ROLLOUT}.{name}"]
        job.copy({f"worker.rollout.val_override_config.{name}": (f"{VALIDATION}.{name}", inherited)})
    job.overrides[f"{VALIDATION}.do_sample"] = True
    same = {"seed": 1, "gpu_memory_utilization": 0.6} | dict.fromkeys(
        ("ignore_eos", "enforce_eager", "max_model_len", "max_num_batched_tokens")
    )
    job.copy({f"worker.rollout.{name}": (f"{ROLLOUT}.{name}", default) for name, default in same.items()})
    job.copy(
        {
            "worker.rollout.tensor_parallel_size": (f"{ROLLOUT}.tensor_model_parallel_size", 2),
            "worker.rollout.val_override_config.max_tokens": (f"{VALIDATION}.max_response_length", None),
        }
    )


def _reward(job: Migration, values: dict[str, Any]) -> None:
    flag = job.first("worker.reward.reward_function", "worker.reward.score_function")
    if not (function := job.text(flag)):
        job.problems.append("EasyR1 needs worker.reward.reward_function, as file.py:name. Add it, or the config file.")
        return
    path, _, name = function.rpartition(":") if ".py:" in function else (function, "", "main")
    if not path.endswith(".py"):
        job.refuse(flag, "must name a Python file, as in ./reward.py:compute_score")
    job.overrides["reward.functions"] = [f"{job.locate(path)}:{name}"]
    for key, value in values.items():
        if key.startswith(prefix := f"{flag}_kwargs.") and (value in ([], None) or job.texts(key)):
            job.has(key)
            job.set_entries(key, f"reward.kwargs.{name}", {key.removeprefix(prefix): value})


def _loss(job: Migration) -> None:
    loss = job.choice("worker.actor.loss_type", _LOSSES, "default")
    job.overrides |= {
        "algorithm.adv_estimator": job.choice("algorithm.adv_estimator", _ESTIMATORS, "grpo"),
        f"{ACTOR}.policy_loss.loss_mode": loss,
    }
    job.copy(
        {
            "algorithm.gamma": ("algorithm.gamma", 1.0),
            "algorithm.lam": ("algorithm.lam", 1.0),
            "worker.actor.clip_ratio_low": (f"{ACTOR}.clip_ratio_low", 0.2),
            "worker.actor.clip_ratio_high": (f"{ACTOR}.clip_ratio_high", 0.3),
            "worker.actor.clip_ratio_dual": (f"{ACTOR}.clip_ratio_c", 3.0),
            "worker.actor.tau_positive": (f"{ACTOR}.tau_pos", None),
            "worker.actor.tau_negative": (f"{ACTOR}.tau_neg", None),
        }
    )
    if loss == "sapo" and job.text("worker.actor.loss_avg_mode") != "seq":
        job.refuse("worker.actor.loss_avg_mode", "is token, and SAPO is averaged by response here. Set it to seq")


def _kl(job: Migration) -> None:
    if job.switch("algorithm.disable_kl"):
        job.drop({"algorithm.use_kl_loss algorithm.kl_*": "algorithm.disable_kl is on"})
        job.overrides[f"{ACTOR}.use_kl_loss"] = False
    elif job.switch("algorithm.use_kl_loss"):
        job.overrides[f"{ACTOR}.use_kl_loss"] = True
        job.copy(
            {
                "algorithm.kl_penalty": (f"{ACTOR}.kl_loss_type", "kl"),
                "algorithm.kl_coef": (f"{ACTOR}.kl_loss_coef", 1e-3),
            }
        )
        job.drop({"algorithm.kl_type algorithm.kl_horizon algorithm.kl_target": "the KL is in the loss"})
    else:
        job.overrides |= {f"{ACTOR}.use_kl_loss": False, "algorithm.use_kl_in_reward": True}
        job.copy(
            {
                "algorithm.kl_penalty": ("algorithm.kl_penalty", "kl"),
                "algorithm.kl_coef": ("algorithm.kl_ctrl.kl_coef", 1e-3),
                "algorithm.kl_type": ("algorithm.kl_ctrl.type", "fixed"),
                "algorithm.kl_horizon": ("algorithm.kl_ctrl.horizon", None),
                "algorithm.kl_target": ("algorithm.kl_ctrl.target_kl", None),
            }
        )
    if any(job.switch(f"worker.ref.{name}") for name in ("fsdp.enable_cpu_offload", "offload.offload_params")):
        job.overrides[f"{REF}.fsdp_config.param_offload"] = True


def _filter(job: Migration) -> None:
    if not job.switch("algorithm.online_filtering"):
        keys = "algorithm.filter_* data.mini_rollout_batch_size trainer.max_try_make_batch"
        job.drop({keys: "algorithm.online_filtering is off"})
        return
    for name, bound in (("algorithm.filter_low", 0.01), ("algorithm.filter_high", 0.99)):
        if job.number(name, bound) != bound:
            job.refuse(name, f"can be carried over only as {bound}: the filter here discards groups that tie")
    job.note(
        "algorithm.online_filtering",
        "discards the groups whose scores tie, where EasyR1 discards those whose mean is near 0 or 1. That is the "
        "same only for a score of 0 or 1",
    )
    metric = job.text("algorithm.filter_key") or "overall"
    job.overrides |= {
        "algorithm.filter_groups.enable": True,
        "algorithm.filter_groups.metric": "score" if metric == "overall" else metric,
    }
    job.copy(
        {
            "trainer.max_try_make_batch": ("algorithm.filter_groups.max_num_gen_batches", 20),
            "data.mini_rollout_batch_size": ("data.gen_batch_size", None),
        }
    )


def _training(job: Migration, worker: str, role: str, fsdp: str) -> None:
    """Translates what the actor and the critic have in common. `role` and `fsdp` are LookOnce's sections."""
    job.overrides[f"{role}.loss_agg_mode"] = job.choice(f"{worker}.loss_avg_mode", _AGGREGATIONS, "token")
    ulysses = job.first(f"{worker}.ulysses_size", f"{worker}.ulysses_sequence_parallel_size")
    job.copy(
        {
            f"{worker}.global_batch_size": (f"{role}.ppo_mini_batch_size", 256),
            f"{worker}.ppo_epochs": (f"{role}.ppo_epochs", 1),
            f"{worker}.max_grad_norm": (f"{role}.optim.clip_grad", 1.0),
            f"{worker}.optim.lr": (f"{role}.optim.lr", 1e-6),
            f"{worker}.optim.weight_decay": (f"{role}.optim.weight_decay", 1e-2),
            f"{worker}.optim.lr_warmup_ratio": (f"{role}.optim.lr_warmup_steps_ratio", 0.0),
            f"{worker}.optim.lr_warmup_steps": (f"{role}.optim.lr_warmup_steps", None),
            f"{worker}.optim.lr_scheduler_type": (f"{role}.optim.lr_scheduler_type", "constant"),
            f"{worker}.optim.min_lr_ratio": (f"{role}.optim.min_lr_ratio", None),
            ulysses: (f"{fsdp}.ulysses_sequence_parallel_size", 1),
            f"{worker}.fsdp.fsdp_size": (f"{fsdp}.fsdp_size", -1),
            f"{worker}.fsdp.enable_full_shard": (f"{fsdp}.reshard_after_forward", True),
            f"{worker}.fsdp.enable_cpu_offload": (f"{fsdp}.offload_policy", False),
            f"{worker}.fsdp.mp_reduce_dtype": (f"{fsdp}.mixed_precision.reduce_dtype", None),
            f"{worker}.offload.offload_params": (f"{fsdp}.param_offload", False),
            f"{worker}.offload.offload_optimizer": (f"{fsdp}.optimizer_offload", False),
        }
    )
    job.overrides[f"{role}.optim.betas"] = job.numbers(f"{worker}.optim.betas") or [0.9, 0.999]
    job.choice(f"{worker}.optim.warmup_style", {"constant": None}, "constant")
    if not job.switch(f"{worker}.dynamic_batching", True):
        job.copy({f"{worker}.micro_batch_size_per_device_for_update": (f"{role}.ppo_micro_batch_size_per_gpu", 4)})
    if (computed := job.choice(f"{worker}.fsdp.mp_param_dtype", _DTYPES, "bf16")) != "bf16":
        job.overrides[f"{fsdp}.mixed_precision.param_dtype"] = computed
    stored = job.choice(f"{worker}.fsdp.torch_dtype", _DTYPES, "fp32")
    if job.choice(f"{worker}.optim.strategy", {"adamw": False, "adamw_bf16": True}, "adamw"):
        # That optimizer carries rounding errors over. Plain bf16 weights would lose most of a small update.
        job.note(f"{worker}.optim.strategy", "becomes AdamW on fp32 weights, which needs more memory")
    else:
        job.overrides[f"{fsdp}.model_dtype"] = stored


def _critic(job: Migration) -> None:
    if job.overrides["algorithm.adv_estimator"] != "gae":
        job.drop({"worker.critic.* trainer.critic_warmup": "only gae has a critic"})
        return
    _training(job, "worker.critic", "critic", "critic.fsdp")
    job.copy(
        {
            "worker.critic.model.model_path": ("critic.model.path", None),
            "worker.critic.cliprange_value": ("critic.cliprange_value", 0.5),
            "trainer.critic_warmup": ("trainer.critic_warmup", None),
        }
    )
    job.drop({"worker.critic.model.enable_gradient_checkpointing": "the critic recomputes as the actor does"})


def _trainer(job: Migration) -> None:
    same = {
        "project_name": "easy_r1",
        "experiment_name": "demo",
        "nnodes": 1,
        "n_gpus_per_node": 8,
        "val_before_train": True,
        "val_only": False,
        "save_freq": -1,
    }
    job.copy({f"trainer.{name}": (f"trainer.{name}", default) for name, default in same.items()})
    job.copy(
        {
            job.first("trainer.total_epochs", "trainer.total_episodes"): ("trainer.total_epochs", 15),
            "trainer.max_steps": ("trainer.total_training_steps", None),
            "trainer.val_freq": ("trainer.test_freq", -1),
            "trainer.val_generations_to_log": ("trainer.log_val_generations", None),
            "trainer.save_checkpoint_path": ("trainer.default_local_dir", None),
        }
    )
    if (kept := job.number("trainer.save_limit", -1)) > 0:
        job.overrides["trainer.max_actor_ckpt_to_keep"] = int(kept)
    if not job.switch("trainer.find_last_checkpoint", True):
        job.overrides["trainer.resume_mode"] = "disable"
    named = job.texts("trainer.logger") or ["wandb"]
    trackers = [name for name in ("wandb", "swanlab", "tensorboard") if name in named]
    if set(named) - {*trackers, "console", "file"}:
        job.note("trainer.logger", "keeps only wandb, swanlab and tensorboard")
    job.overrides |= {"trainer.logger": ["console", *trackers], "trainer.export_dtype": "bf16"}
