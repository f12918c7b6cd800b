"""Translates ms-swift 3's flags and defaults into overrides.

ms-swift's batch sizes count responses and its steps are optimizer updates. LookOnce counts prompts, and a step may have
several updates.
"""

import math
from pathlib import PurePath

from conf.errors import ConfigError
from trainer.migrate.distillation import convert_swift
from trainer.migrate.migration import ACTOR, FSDP, MODEL, NO_LIMIT, OPTIM, REF, ROLLOUT, VALIDATION, Migration
from trainer.migrate.shell import LOOKUP

PROGRAM = r"(.*[/.])?rlhf(\.py)?"
_AGGREGATIONS = {"grpo": "seq-mean-token-mean", "bnpo": "token-mean", "dr_grpo": "seq-mean-token-sum-norm"}
_LOSSES = {"token": "vanilla", "sequence": "gspo", "sequence_token": "gspo"}
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_LOGGED_SAMPLES = 8
_REWARD_FLAGS: dict[str, dict[str, type]] = {
    "cosine": {
        "cosine-min-len-value-wrong": float,
        "cosine-max-len-value-wrong": float,
        "cosine-min-len-value-correct": float,
        "cosine-max-len-value-correct": float,
        "cosine-max-len": int,
    },
    "repetition": {"repetition-n-grams": int, "repetition-max-penalty": float},
    "soft_overlong": {"soft-max-length": int, "soft-cache-length": int},
}
DROPPED = {
    "hub-token swanlab-token swanlab-lark-secret": "credentials stay in the environment",
    "dataloader-drop-last": "an epoch's last partial batch is always dropped",
    "per-device-eval-batch-size": "validation takes as many prompts at once as training",
    "padding-free": "rows are always packed without padding",
    "move-model-batches": "weights always reach the engine a bucket at a time",
    "num-infer-workers gc-collect-after-offload": "it is obsolete",
    "async-generate": "generation waits for the latest weights, unless trainer.v1.trainer_mode=separate_async",
    "lora-dropout": "dropout is always off",
    "model-type template": "the checkpoint's own files say it",
    "use-hf": "a hub id always means the Hugging Face hub",
    "dataset-num-proc load-from-cache-file": "lengths come from image headers, and are cached",
    "data-seed": "--seed seeds everything",
    "vllm-server-host vllm-server-port vllm-server-base-url": "LookOnce starts the engine itself",
    "$IMAGE_MAX_TOKEN_NUM": "set data.max_pixels to it times a token's pixels, which are 1024 on Qwen3-VL",
    "$PYTORCH_CUDA_ALLOC_CONF": "an engine that sleeps gets the allocator that it needs",
}


def convert(job: Migration) -> None:
    """Adds the overrides and notes for a `swift rlhf` GRPO or GKD job to the migration."""
    is_gkd = job.choice("rlhf-type", {"grpo": False, "gkd": True}, "grpo")
    for name in ("global-batch-size", "micro-batch-size"):
        if "rlhf-type" in job.script.flags and (flag := job.script.flags.get(name)):
            raise ConfigError(
                f"{flag} belongs to `megatron rlhf`, whose units and defaults differ. Give a `swift rlhf` job."
            )
    job.set_model("model")
    is_lora = tuning(job)
    _data(job)
    _reward_model(job)
    chat_template(job)
    _reward_settings(job)
    updates = _batches(job, group_size=1 if is_gkd else 8)
    _sampling(job)
    _loss(job)
    optimizer(job, is_lora)
    convert_swift(job, is_gkd)
    # Under LoRA the reference is the actor's own model, unless it has the adapter.
    memory(job, has_reference=_reference(job) or not is_lora)
    intervals(job, updates)
    constant_lr(job)
    tracking(job)
    job.drop(DROPPED)


def tuning(job: Migration) -> bool:
    """Translates LoRA, frozen parts, the dtype and the attention kernel, and returns whether the job uses LoRA."""
    is_lora = job.choice("tuner-type" if job.has("tuner-type") else "train-type", {"lora": True, "full": False}, "lora")
    parts = (("vit", "vision", True), ("aligner", "aligner", True), ("llm", "language", False))
    job.overrides[f"{MODEL}.freeze"] = [part for name, part, default in parts if job.switch(f"freeze-{name}", default)]
    if is_lora:
        job.copy({"lora-rank": (f"{MODEL}.lora_rank", 8), "lora-alpha": (f"{MODEL}.lora_alpha", 32)})
        layers = job.texts("target-modules")
        job.overrides[f"{MODEL}.target_modules"] = "all-linear" if layers in ([], ["all-linear"]) else layers
        job.copy({"target-regex": (f"{MODEL}.target_modules", None), "adapters": (f"{MODEL}.lora_adapter_path", None)})
        if not job.has("lora-dropout"):
            job.notes.append("ms-swift's adapters have a dropout of 0.05. Here dropout is always off.")
        job.note("lora-dropout", "is dropped: dropout is always off")
    else:
        job.drop({"lora-rank lora-alpha target-modules": "all weights train"})
    dtype = job.overrides["trainer.export_dtype"] = job.choice("torch-dtype", _DTYPES, "bfloat16")
    if dtype != "bf16":  # Accelerators compute in bf16 by default.
        job.overrides[f"{FSDP}.mixed_precision.param_dtype"] = dtype
    if kernel := job.text("attn-impl"):
        name = "flash_attention_2" if kernel == "flash_attn" else kernel
        job.overrides[f"{MODEL}.override_config.attn_implementation"] = name
    return is_lora


def _data(job: Migration) -> None:
    data_files(job)
    lists = {"external-plugins": "reward.plugins", "reward-funcs": "reward.functions"}
    job.overrides |= {key: values for name, key in lists.items() if (values := job.texts(name))}
    if weights := job.texts("reward-weights"):
        job.overrides["reward.weights"] = [job.parse_number("reward-weights", text, float) for text in weights]
    job.copy({"max-length": ("data.max_prompt_length", NO_LIMIT)})
    job.copy({"max-completion-length": ("data.max_response_length", 512)})
    if not job.has("max-length"):
        job.notes.append(
            f"ms-swift takes a prompt as long as the model does. Here data.max_prompt_length is {NO_LIMIT}."
        )
    if job.choice("truncation-strategy", {"left": True, "delete": False}, "left"):
        job.notes.append("ms-swift would cut a prompt that is too long. Here such a row is dropped and counted.")


def data_files(job: Migration) -> None:
    """Translates the files, the validation split, and how rows are read."""
    lists = {"dataset": "data.train_files", "val-dataset": "data.val_files"}
    job.overrides |= {key: values for name, key in lists.items() if (values := job.texts(name))}
    job.copy(
        {
            "system": ("data.system_prompt", None),
            "dataset-shuffle": ("data.shuffle", True),
            "seed": ("trainer.seed", 42),
            "dataloader-num-workers": ("data.dataloader_num_workers", 1),
            "max-pixels": ("data.max_pixels", None),
            "$MAX_PIXELS": ("data.max_pixels", None),
            "$MIN_PIXELS": ("data.min_pixels", None),
        }
    )
    if job.has("val-dataset"):
        job.note("split-dataset-ratio", "is dropped: there is a --val_dataset")
    else:
        job.copy({"split-dataset-ratio": ("data.val_ratio", 0.0)})
    if r"\n" in job.overrides.get("data.system_prompt", ""):  # ms-swift reads it as a line break.
        raise ConfigError(
            f"{job.script.flags['system']} has a line break, which an override cannot hold. Name a .txt file."
        )
    job.overrides |= {
        "data.filter_overlong_prompts": True,
        "data.skip_bad_rows": not job.switch("strict"),
        "data.require_answer": False,  # ms-swift's rewards read whichever columns they like.
    }


def chat_template(job: Migration) -> None:
    if job.has("enable-thinking"):
        job.overrides["data.apply_chat_template_kwargs.enable_thinking"] = job.switch("enable-thinking")
    if flag := job.script.flags.get("response-prefix"):
        # An override has one line, and both tools read `\n` in the prefix as a line break.
        flag.values[:] = [value.replace("\n", r"\n") for value in flag.values]
    if prefix := job.text("response-prefix"):
        job.overrides["data.response_prefix"] = prefix
    elif prefix is not None:
        job.note(
            "response-prefix",
            "is empty, and is dropped: a `<think>` that the chat template writes stays in the prompt, unless "
            f"{MODEL}.custom_chat_template leaves it out",
        )


def _reward_model(job: Migration) -> None:
    """Translates a scalar-head reward model, which comes after the reward functions in `--reward_weights`."""
    if not (models := job.texts("reward-model")):
        return
    if len(models) > 1:
        raise ConfigError(
            f"{job.script.flags['reward-model']} names {len(models)} models, and a job starts one. Keep one, and call "
            "the others from a reward function."
        )
    if job.texts("reward-model-plugin") not in ([], ["default"]):
        raise ConfigError(
            f"{job.script.flags['reward-model-plugin']} cannot be carried over. Remove it if the model has a scalar "
            "head. For a chat model, remove --reward_model too, and add the `judge` reward: see docs/reward-models.md."
        )
    if job.has("reward-adapters"):
        raise ConfigError(f"{job.script.flags['reward-adapters']} cannot be carried over. Merge it into the model.")
    job.overrides |= {
        "reward.reward_model.enable": True,
        "reward.reward_model.model_path": models[0],
        "reward.functions": [*job.overrides.get("reward.functions", []), "reward_model"],
    }
    job.drop({"reward-model-type": "the checkpoint's own files say it"})


def _reward_settings(job: Migration) -> None:
    """Translates the flags of ms-swift's rewards on length and repetition into those rewards' keywords."""
    functions = job.overrides.get("reward.functions", [])
    for reward, flags in _REWARD_FLAGS.items():
        for name, kind in flags.items():
            if reward not in functions:
                job.note(name, f"is dropped: --reward_funcs does not name {reward}")
            elif (text := job.text(name)) is not None:
                job.overrides[f"reward.kwargs.{reward}.{name.replace('-', '_')}"] = job.parse_number(name, text, kind)
    if "soft_overlong" in functions and not job.has("soft-cache-length"):
        raise ConfigError("The reward soft_overlong needs --soft_cache_length. Set it in the file.")


def devices(job: Migration) -> tuple[int, int]:
    """Translates and returns the number of nodes, and of devices on each."""
    if not job.has("$NPROC_PER_NODE"):
        job.notes.append("NPROC_PER_NODE is not set, so the batch sizes are those of one device. Set it in the file.")
    nodes, per_node = job.count("$NNODES", 1), job.count("$NPROC_PER_NODE", 1)
    job.overrides |= {"trainer.nnodes": nodes, "trainer.n_gpus_per_node": per_node}
    return nodes, per_node


def _batches(job: Migration, group_size: int) -> int:
    """Translates the device counts and batch sizes, and returns the number of optimizer updates in a step."""
    nodes, per_node = devices(job)
    per_device, n = job.count("per-device-train-batch-size", 1), job.count("num-generations", group_size)
    per_pass, accumulation = per_device * per_node * nodes, job.count("gradient-accumulation-steps", 1)
    per_update = per_pass * accumulation
    generated = job.count("generation-batch-size", per_pass * job.count("steps-per-generation", accumulation))
    per_step, epochs = max(generated, per_update), job.count("num-iterations", 1)
    if per_update % n or per_step % per_update:
        raise ConfigError(
            f"An update has {per_device} x {accumulation} responses on each of {nodes * per_node} devices. That must "
            f"be whole groups of {n}, and divide a step's {per_step}. Set NPROC_PER_NODE in the file, or change "
            "--gradient_accumulation_steps."
        )
    job.overrides |= {
        "data.train_batch_size": per_step // n,
        f"{ROLLOUT}.n": n,
        f"{ACTOR}.ppo_mini_batch_size": per_update // n,
        f"{ACTOR}.ppo_micro_batch_size_per_gpu": per_device,
        f"{ACTOR}.ppo_epochs": epochs,
    }
    return per_step // per_update * epochs


def _sampling(job: Migration) -> None:
    for name, default in (("temperature", 0.9), ("top-p", 0.9), ("top-k", 50)):
        for section in (ROLLOUT, VALIDATION):
            job.copy({name: (f"{section}.{name.replace('-', '_')}", default)})
    job.overrides |= {f"{VALIDATION}.do_sample": True, f"{VALIDATION}.n": job.overrides[f"{ROLLOUT}.n"]}
    job.copy({"repetition-penalty": (f"{ROLLOUT}.repetition_penalty", 1.0)})
    job.overrides["rollout"] = "vllm" if job.switch("use-vllm") else "native"
    if job.overrides["rollout"] == "native":
        for name in job.script.flags:
            if name.startswith("vllm-") or name in ("sleep-level", "tensor-parallel-size"):
                job.note(name, "is dropped: --use_vllm is off")
        return
    job.copy(
        {
            "vllm-gpu-memory-utilization": (f"{ROLLOUT}.gpu_memory_utilization", 0.9),
            "tensor-parallel-size": (f"{ROLLOUT}.tensor_model_parallel_size", 1),
            "vllm-tensor-parallel-size": (f"{ROLLOUT}.tensor_model_parallel_size", None),
            "vllm-max-model-len": (f"{ROLLOUT}.max_model_len", None),
            "vllm-max-num-seqs": (f"{ROLLOUT}.max_num_seqs", None),
            "vllm-enforce-eager": (f"{ROLLOUT}.enforce_eager", None),
            "vllm-enable-prefix-caching": (f"{ROLLOUT}.enable_prefix_caching", None),
        }
    )
    if job.choice("vllm-mode", {"colocate": False, "server": True}, "colocate"):
        job.overrides["actor_rollout_ref.hybrid_engine"] = False
        job.note("vllm-mode", f"gives the engine a pool of its own. Size it with {ROLLOUT}.n_gpus_per_node")
    level = job.choice("sleep-level", {"0": None, "1": 1, "2": 2}, "0")
    job.overrides |= {f"{ROLLOUT}.free_cache_engine": bool(level), f"{ROLLOUT}.sleep_level": level}


def _loss(job: Migration) -> None:
    beta = job.number("beta", 0.04)
    scales = job.choice("scale-rewards", {"true": True, "group": True, "false": False, "none": False}, "true")
    job.overrides |= {
        "algorithm.adv_estimator": "grpo",
        "algorithm.norm_adv_by_std_in_grpo": scales,
        "algorithm.std_epsilon": 1e-4,
        f"{ACTOR}.policy_loss.loss_mode": job.choice("importance-sampling-level", _LOSSES, "token"),
        f"{ACTOR}.loss_agg_mode": job.choice("loss-type", _AGGREGATIONS | {"dapo": "token-mean"}, "grpo"),
        f"{ACTOR}.clip_ratio_c": None,
        f"{ACTOR}.use_kl_loss": bool(beta),
        f"{ACTOR}.kl_loss_coef": beta,
        f"{ACTOR}.kl_loss_type": "k3",
    }
    job.copy({"epsilon": (f"{ACTOR}.clip_ratio_low", 0.2)})
    job.copy(
        {
            "epsilon-high": (f"{ACTOR}.clip_ratio_high", job.overrides[f"{ACTOR}.clip_ratio_low"]),
            "delta": (f"{ACTOR}.clip_ratio_c", None),
        }
    )
    if job.switch("dynamic-sample"):
        job.overrides["algorithm.filter_groups.enable"] = True
        job.overrides["algorithm.filter_groups.max_num_gen_batches"] = 1 + job.count("max-resample-times", 3)


def _reference(job: Migration) -> bool:
    """Translates `--ref_adapters`, and returns whether the reference has the adapter."""
    if not (adapters := job.texts("ref-adapters")):
        return False
    own = job.overrides.get(f"{MODEL}.lora_adapter_path")
    if not own or list(map(PurePath, adapters)) != [PurePath(own)]:
        raise ConfigError(
            f"{job.script.flags['ref-adapters']} can be carried over only if --adapters names the same LoRA adapter."
        )
    job.overrides[f"{REF}.include_adapter"] = True
    return True


def optimizer(job: Migration, is_lora: bool) -> None:
    job.overrides[f"{OPTIM}.betas"] = [job.number("adam-beta1", 0.9), job.number("adam-beta2", 0.95)]
    job.copy(
        {
            "learning-rate": (f"{OPTIM}.lr", 1e-4 if is_lora else 1e-5),
            "lr-scheduler-type": (f"{OPTIM}.lr_scheduler_type", "cosine"),
            "warmup-ratio": (f"{OPTIM}.lr_warmup_steps_ratio", 0.0),
            "weight-decay": (f"{OPTIM}.weight_decay", 0.1),
            "max-grad-norm": (f"{OPTIM}.clip_grad", 1.0),
        }
    )


def memory(job: Migration, has_reference: bool) -> None:
    """Translates the DeepSpeed stage, offloading and the other memory settings to FSDP2's."""
    stage = job.text("deepspeed") or "zero0"
    if stage not in ("zero0", "zero1", "zero2", "zero3", "zero2_offload", "zero3_offload"):
        job.note("deepspeed", "is taken for zero3: a DeepSpeed config is not read")
        stage = "zero3"
    job.overrides |= {
        "strategy": "fsdp2",
        f"{FSDP}.fsdp_size": -1,
        f"{FSDP}.reshard_after_forward": stage.startswith("zero3"),
        f"{FSDP}.offload_policy": stage.endswith("offload"),
    }
    job.copy(
        {
            "offload-model": (f"{FSDP}.param_offload", False),
            "offload-optimizer": (f"{FSDP}.optimizer_offload", False),
            "sequence-parallel-size": (f"{FSDP}.ulysses_sequence_parallel_size", 1),
            "gradient-checkpointing": (f"{MODEL}.enable_gradient_checkpointing", True),
        }
    )
    if has_reference:
        job.copy({"offload-model": (f"{REF}.fsdp_config.param_offload", False)})


def intervals(job: Migration, updates: int) -> None:
    """Translates the run's length, the warm-up, and the save, validation and logging intervals into steps."""

    def steps(name: str, default: float) -> int:
        given = job.number(name, default)
        if 0 < given < 1:
            raise ConfigError(
                f"{job.script.flags[name]} is a share of the run, whose length the rows decide. Give steps."
            )
        return math.ceil(given / updates) if given > 0 else -1

    job.copy(
        {"num-train-epochs": ("trainer.total_epochs", 3), "save-total-limit": ("trainer.max_actor_ckpt_to_keep", None)}
    )
    for name, key in (("max-steps", "trainer.total_training_steps"), ("warmup-steps", f"{OPTIM}.lr_warmup_steps")):
        if (count := steps(name, 0)) > 0:
            job.overrides[key] = count
    strategy, interval = "steps", 500.0
    # The evaluation strategy and interval default to those of saving.
    for name, key in (("save", "trainer.save_freq"), ("eval", "trainer.test_freq")):
        strategy = job.choice(f"{name}-strategy", {option: option for option in ("steps", "epoch", "no")}, strategy)
        every, interval = steps(f"{name}-steps", interval), job.number(f"{name}-steps", interval)
        job.overrides[key] = -1 if strategy == "no" else every
        if strategy == "epoch":
            job.notes.append(
                f"{key} counts steps, and is {every}. For once an epoch, set it to the plan's steps an epoch."
            )
    job.overrides["trainer.val_before_train"] = job.switch("eval-on-start")
    job.overrides["trainer.log_freq"] = max(steps("logging-steps", 5), 1)


def constant_lr(job: Migration) -> None:
    """Translates Transformers' constant learning-rate schedules.

    LookOnce's `constant` has a warm-up, like Transformers' `constant_with_warmup`. Transformers' `constant` has none.
    """
    if job.overrides[f"{OPTIM}.lr_scheduler_type"] == "constant":
        job.overrides[f"{OPTIM}.lr_warmup_steps_ratio"] = 0.0
        job.overrides.pop(f"{OPTIM}.lr_warmup_steps", None)
        for name in ("warmup-ratio", "warmup-steps"):
            job.note(name, "is dropped: ms-swift's constant schedule has no warm-up")
    elif job.overrides[f"{OPTIM}.lr_scheduler_type"] == "constant_with_warmup":
        job.overrides[f"{OPTIM}.lr_scheduler_type"] = "constant"


def tracking(job: Migration) -> None:
    named = job.texts("report-to") or ["tensorboard"]
    trackers = [name for name in ("wandb", "swanlab", "tensorboard") if name in named]
    if set(named) - {*trackers, "none"}:
        job.note("report-to", "keeps only wandb, swanlab and tensorboard")
    job.overrides["trainer.logger"] = ["console", *trackers]
    folder = job.text("output-dir")
    job.copy(
        {
            "output-dir": ("trainer.default_local_dir", None),
            "run-name": ("trainer.experiment_name", folder and PurePath(folder).name),
            "swanlab-exp-name": ("trainer.experiment_name", None),
            "$WANDB_PROJECT": ("trainer.project_name", None),
            "swanlab-project": ("trainer.project_name", None),
        }
    )
    if job.switch("log-completions"):
        job.overrides["trainer.rollout_data_dir"] = LOOKUP.format("trainer.default_local_dir") + "/completions"
        job.overrides["trainer.log_train_generations"] = _LOGGED_SAMPLES
