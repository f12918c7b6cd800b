"""Translates slime's flags and defaults into overrides.

slime's global batch size counts responses and its warm-up counts optimizer updates. LookOnce counts prompts and steps.
"""

import json
import math

from conf.errors import ConfigError
from trainer.migrate.distillation import convert_slime
from trainer.migrate.migration import ACTOR, FSDP, MODEL, NO_LIMIT, OPTIM, REF, ROLLOUT, VALIDATION, Migration

PROGRAM = r"(.*/)?train\w*\.py"
_MEGATRON, _CORRECTION = f"{ACTOR}.megatron", "algorithm.rollout_correction"
_TRANSFORMER = f"{_MEGATRON}.override_transformer_config"
_ESTIMATORS = {  # Each of slime's estimators is an advantage estimator and a policy loss here.
    "grpo": ("grpo", "vanilla"),
    "gspo": ("grpo", "gspo"),
    "cispo": ("grpo", "cispo"),
    "reinforce_plus_plus": ("reinforce_plus_plus", "vanilla"),
    "reinforce_plus_plus_baseline": ("reinforce_plus_plus_baseline", "vanilla"),
    "ppo": ("gae", "vanilla"),
}
_DROPPED = {
    "load ref-load": "the actor and the reference start from --hf-checkpoint, and a run resumes from its own folder",
    "wandb-key": "credentials stay in the environment; export WANDB_API_KEY",
    "wandb-mode wandb-team": "export WANDB_MODE or WANDB_ENTITY instead",
    "disable-wandb-random-suffix": "a run's name never gets a suffix",
    "apply-chat-template": "the chat template is always applied",
    "balance-data": "ranks are always balanced",
    "group-rm": "a reward that takes `samples` is given whole groups",
    "sequence-parallel": "it is on wherever layers are split",
    "megatron-to-hf-mode": "Hugging Face folders always load directly",
    "attention-dropout hidden-dropout": "dropout is always off",
    "seed": "--rollout-seed seeds everything",
    "num-layers hidden-size ffn-hidden-size num-attention-heads group-query-attention num-query-groups kv-channels "
    "vocab-size swiglu normalization norm-epsilon qk-layernorm add-qkv-bias disable-bias-linear rotary-base "
    "use-rotary-position-embeddings position-embedding-type untie-embeddings-and-output-weights num-experts "
    "moe-ffn-hidden-size moe-router-topk moe-router-score-function moe-layer-freq": "the model's config.json says it",
}


def convert(job: Migration) -> None:
    """Adds the overrides and notes for a slime job to the migration."""
    job.set_model("hf-checkpoint")
    is_megatron = job.choice("train-backend", {"megatron": True, "fsdp": False}, "megatron")
    _data(job)
    _chat_template(job)
    updates = _batches(job)
    _sampling(job)
    _reward(job)
    _loss(job)
    convert_slime(job)
    _optimizer(job, is_megatron, updates)
    offloads = _placement(job)
    (_megatron if is_megatron else _fsdp)(job, offloads)
    _tracking(job)
    job.drop(_DROPPED)


def _data(job: Migration) -> None:
    job.copy(
        {
            "prompt-data": ("data.train_files", None),
            "input-key": ("data.prompt_key", "input"),
            "label-key": ("data.answer_key", None),
            "rollout-shuffle": ("data.shuffle", False),
            "rollout-seed": ("trainer.seed", 42),
            "rollout-max-prompt-len": ("data.max_prompt_length", NO_LIMIT),
            "rollout-max-response-len": ("data.max_response_length", NO_LIMIT),
            "rollout-max-context-len": (f"{ROLLOUT}.max_model_len", None),
        }
    )
    job.overrides["data.require_answer"] = job.has("label-key")
    job.overrides["data.filter_overlong_prompts"] = job.has("rollout-max-prompt-len")
    for name, key in (("prompt", "data.max_prompt_length"), ("response", "data.max_response_length")):
        if not job.has(f"rollout-max-{name}-len"):
            job.notes.append(f"slime has no limit on a {name}. LookOnce needs one, so {key} is {NO_LIMIT}.")
    try:
        columns = json.loads(job.text("multimodal-keys") or "{}")
        job.overrides |= {f"data.{kind}_key": str(columns.pop(kind)) for kind in ("image", "video") if kind in columns}
    except (ValueError, TypeError, AttributeError):
        columns = None
    if columns != {}:
        flag = job.script.flags["multimodal-keys"]
        raise ConfigError(f"""{flag} must be JSON that names image and video columns, as in '{{"image": "images"}}'.""")
    if sets := job.texts("eval-prompt-data"):
        if len(sets) > 1 and len(sets) % 2:
            raise ConfigError(f"{job.script.flags['eval-prompt-data']} takes pairs. Give each file a name before it.")
        job.overrides["data.val_files"] = list(map("=".join, zip(sets[::2], sets[1::2], strict=False))) or sets


def _chat_template(job: Migration) -> None:
    try:
        keywords = json.loads(job.text("apply-chat-template-kwargs") or "{}").items()
    except (ValueError, AttributeError):
        keywords = None
    if keywords is None or any(not name.isidentifier() or isinstance(value, dict | list) for name, value in keywords):
        flag = job.script.flags["apply-chat-template-kwargs"]
        raise ConfigError(f"""{flag} must be JSON with plain values, as in '{{"enable_thinking": false}}'.""")
    job.overrides |= {f"data.apply_chat_template_kwargs.{name}": value for name, value in keywords}


def _batches(job: Migration) -> int:
    """Translates the batch sizes and the run's length, and returns the number of optimizer updates in a step."""
    prompts, n = job.count("rollout-batch-size", 0), job.count("n-samples-per-prompt", 1)
    updates = job.count("num-steps-per-rollout", 1)
    per_update = job.count("global-batch-size", 0) or prompts * n / updates
    if per_update % n or (prompts and prompts * n % per_update):
        raise ConfigError(
            f"An update of {per_update:g} responses must hold whole groups of {n}, and divide a step's {prompts * n}. "
            "Change --global-batch-size."
        )
    job.overrides[f"{ROLLOUT}.n"] = n
    sizes = {"data.train_batch_size": prompts, f"{ACTOR}.ppo_mini_batch_size": int(per_update // n)}
    job.overrides |= {key: size for key, size in sizes.items() if size}
    job.copy(
        {
            "num-rollout": ("trainer.total_training_steps", None),
            "num-epoch": ("trainer.total_epochs", None),
            "use-dynamic-batch-size": (f"{ACTOR}.use_dynamic_bsz", False),
            "max-tokens-per-gpu": (f"{ACTOR}.ppo_max_token_len_per_gpu", None),
            "micro-batch-size": (
                f"{ACTOR}.ppo_micro_batch_size_per_gpu",
                None if job.has("use-dynamic-batch-size") else 1,
            ),
        }
    )
    return int(prompts * n // per_update) if prompts else updates


def _sampling(job: Migration) -> None:
    job.overrides["rollout"] = "sglang"
    for name, default in (("temperature", 1.0), ("top-p", 1.0), ("top-k", -1)):
        key = name.replace("-", "_")
        job.copy({f"rollout-{name}": (f"{ROLLOUT}.{key}", default)})
        job.copy({f"eval-{name}": (f"{VALIDATION}.{key}", job.overrides[f"{ROLLOUT}.{key}"])})
    job.copy(
        {
            "n-samples-per-eval-prompt": (f"{VALIDATION}.n", 1),
            "eval-max-response-len": (f"{VALIDATION}.max_response_length", None),
            "eval-interval": ("trainer.test_freq", -1),
            "rollout-num-gpus-per-engine": (f"{ROLLOUT}.tensor_model_parallel_size", 1),
            "sglang-mem-fraction-static": (f"{ROLLOUT}.gpu_memory_utilization", None),
            "sglang-max-running-requests": (f"{ROLLOUT}.max_num_seqs", None),
            "sglang-disable-cuda-graph": (f"{ROLLOUT}.enforce_eager", None),
            "sglang-attention-backend": (f"{ROLLOUT}.engine_kwargs.sglang.attention_backend", None),
        }
    )
    job.overrides[f"{VALIDATION}.do_sample"] = True
    job.overrides["trainer.val_before_train"] = not job.switch("skip-eval-before-train") and job.has("eval-interval")
    if sizes := job.texts("sglang-cuda-graph-bs"):
        parsed = [job.parse_number("sglang-cuda-graph-bs", size, int) for size in sizes]
        job.overrides[f"{ROLLOUT}.cudagraph_capture_sizes"] = parsed
    megabytes = job.count("update-weight-buffer-size", 2**29) / 2**20
    job.overrides[f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes"] = megabytes


def _reward(job: Migration) -> None:
    if path := job.text("custom-rm-path"):
        job.overrides["reward.functions"] = [path]
        job.note("rm-type", "is dropped: --custom-rm-path replaces it")
        job.copy({"reward-key": (f"reward.kwargs.{path.rpartition('.')[2]}.reward_key", None)})
    elif job.has("rm-url") and job.text("rm-type") == "remote_rm":
        job.overrides["reward.functions"] = ["remote"]
        job.copy(
            {"rm-url": ("reward.kwargs.remote.url", None), "reward-key": ("reward.kwargs.remote.reward_key", None)}
        )
    elif job.has("rm-type"):
        if not job.choice("rm-type", {"math": True, "deepscaler": False, "dapo": False}, ""):
            job.note("rm-type", "becomes `math`, which gives 1 for a right boxed answer and else 0")
        job.overrides["reward.functions"] = ["math"]


def _loss(job: Migration) -> None:
    estimator, loss = job.choice("advantage-estimator", _ESTIMATORS, "grpo")
    job.choice("loss-type", {"policy_loss": None}, "policy_loss")
    job.overrides |= {
        "algorithm.adv_estimator": estimator,
        "algorithm.norm_adv_by_std_in_grpo": not job.switch("disable-grpo-std-normalization"),
        f"{ACTOR}.policy_loss.loss_mode": loss,
        f"{ACTOR}.loss_agg_mode": "token-mean" if job.switch("calculate-per-token-loss") else "seq-mean-token-mean",
        f"{ACTOR}.clip_ratio_c": None,
    }
    job.copy({"eps-clip": (f"{ACTOR}.clip_ratio_low", 0.2)})
    job.copy(
        {
            "eps-clip-high": (f"{ACTOR}.clip_ratio_high", job.overrides[f"{ACTOR}.clip_ratio_low"]),
            "eps-clip-c": (f"{ACTOR}.clip_ratio_c", None),
            "entropy-coef": (f"{ACTOR}.entropy_coeff", 0.0),
            "use-kl-loss": (f"{ACTOR}.use_kl_loss", False),
            "kl-loss-coef": (f"{ACTOR}.kl_loss_coef", 0.0),
            "kl-loss-type": (f"{ACTOR}.kl_loss_type", "k1"),
            "kl-coef": ("algorithm.kl_ctrl.kl_coef", 0.0),
            "gamma": ("algorithm.gamma", None),
            "lambd": ("algorithm.lam", None),
            "use-rollout-logprobs": (f"{_CORRECTION}.bypass_mode", None),
        }
    )
    if job.number("kl-coef", 0):
        job.copy({"kl-loss-type": ("algorithm.kl_penalty", "k1")})
        job.overrides["algorithm.use_kl_in_reward"] = True
    if estimator == "gae":
        job.copy(
            {"value-clip": ("critic.cliprange_value", 0.2), "critic-lr": ("critic.optim.lr", job.number("lr", 1e-6))}
        )
    if job.switch("use-tis"):
        job.overrides[f"{_CORRECTION}.rollout_is"] = "token"
        job.copy({"tis-clip": (f"{_CORRECTION}.rollout_is_threshold", 2.0)})
    for name, mode in (("use-routing-replay", "R2"), ("use-rollout-routing-replay", "R3")):
        if job.switch(name):
            job.overrides[f"{ACTOR}.router_replay.mode"] = mode
    if "check_reward_nonzero_std" in (job.text("dynamic-sampling-filter-path") or ""):
        job.overrides["algorithm.filter_groups.enable"] = True
    else:
        job.note("dynamic-sampling-filter-path", "is dropped: the only filter here discards groups that tie")


def _optimizer(job: Migration, is_megatron: bool, updates: int) -> None:
    """Translates the optimizer and its schedule, whose defaults in slime depend on the training backend."""
    schedule, decay, beta2 = ("linear", 0.01, 0.999) if is_megatron else ("constant", 0.0, 0.95)
    job.choice("optimizer", {"adam": None}, "adam")
    job.copy(
        {
            "lr": (f"{OPTIM}.lr", 1e-6),
            "lr-decay-style": (f"{OPTIM}.lr_scheduler_type", schedule),
            "lr-warmup-fraction": (f"{OPTIM}.lr_warmup_steps_ratio", None),
            "weight-decay": (f"{OPTIM}.weight_decay", decay),
            "clip-grad": (f"{OPTIM}.clip_grad", 1.0),
        }
    )
    job.overrides[f"{OPTIM}.betas"] = [job.number("adam-beta1", 0.9), job.number("adam-beta2", beta2)]
    if warmup := job.number("lr-warmup-iters", 0):
        job.overrides[f"{OPTIM}.lr_warmup_steps"] = math.ceil(warmup / updates)
    if (min_lr := job.number("min-lr", 0)) and (lr := job.number("lr", 1e-6)):
        job.overrides[f"{OPTIM}.min_lr_ratio"] = min_lr / lr


def _placement(job: Migration) -> bool:
    """Translates the GPU counts, and returns whether the trainer offloads while a colocated engine generates."""
    job.copy({"actor-num-nodes": ("trainer.nnodes", 1), "actor-num-gpus-per-node": ("trainer.n_gpus_per_node", 8)})
    colocated = job.overrides["actor_rollout_ref.hybrid_engine"] = job.switch("colocate")
    if colocated:
        job.drop({"rollout-num-gpus num-gpus-per-node": "a colocated engine has the actor's devices"})
    elif devices := job.count("rollout-num-gpus", 0):
        per_node = min(devices, job.count("num-gpus-per-node", 8))
        if devices % per_node:
            raise ConfigError(
                f"The engine's {devices} GPUs do not fill nodes of {per_node}. Change --rollout-num-gpus."
            )
        job.overrides |= {f"{ROLLOUT}.nnodes": devices // per_node, f"{ROLLOUT}.n_gpus_per_node": per_node}
    return colocated


def _megatron(job: Migration, offloads: bool) -> None:
    job.overrides["strategy"] = "megatron"
    for name in ("tensor-model", "pipeline-model", "context", "expert-model"):
        job.copy({f"{name}-parallel-size": (f"{_MEGATRON}.{name.replace('-', '_')}_parallel_size", 1)})
    # Megatron splits each expert as it splits the other layers, unless told otherwise.
    has_experts = job.has("num-experts") or job.overrides[f"{_MEGATRON}.expert_model_parallel_size"] != 1
    default = job.overrides[f"{_MEGATRON}.tensor_model_parallel_size"] if has_experts else 1
    job.copy({"expert-tensor-parallel-size": (f"{_MEGATRON}.expert_tensor_parallel_size", default)})
    job.note("num-experts", "is dropped: the model's config.json says it")
    job.overrides |= {f"{_MEGATRON}.{part}_offload": offloads for part in ("param", "grad", "optimizer")}
    job.overrides[f"{REF}.megatron.param_offload"] = True
    job.overrides[f"{MODEL}.enable_gradient_checkpointing"] = job.has("recompute-granularity")
    if not job.choice("recompute-granularity", {"full": True, "selective": False}, "full"):
        job.note("recompute-granularity", "becomes full: layers are recomputed whole")
    for name in ("recompute-method", "attention-backend"):
        job.copy({name: (f"{_TRANSFORMER}.{name.replace('-', '_')}", None)})
    for name, key in (
        ("recompute-num-layers", "recompute_num_layers"),
        ("decoder-first-pipeline-num-layers", "num_layers_in_first_pipeline_stage"),
        ("decoder-last-pipeline-num-layers", "num_layers_in_last_pipeline_stage"),
    ):
        if layers := job.count(name, 0):
            job.overrides[f"{_TRANSFORMER}.{key}"] = layers
    for name, key in (
        ("attention-softmax-in-fp32", f"{_TRANSFORMER}.attention_softmax_in_fp32"),
        ("accumulate-allreduce-grads-in-fp32", f"{_MEGATRON}.override_ddp_config.grad_reduce_in_fp32"),
        *(
            (name, f"{OPTIM}.override_optimizer_config.{name.replace('-', '_')}")
            for name in ("optimizer-cpu-offload", "overlap-cpu-optimizer-d2h-h2d", "use-precision-aware-optimizer")
        ),
    ):
        if job.switch(name):
            job.overrides[key] = True


def _fsdp(job: Migration, offloads: bool) -> None:
    job.overrides |= {"strategy": "fsdp2", f"{FSDP}.fsdp_size": -1, f"{REF}.fsdp_config.param_offload": True}
    job.overrides |= {f"{FSDP}.{part}_offload": offloads for part in ("param", "optimizer")}
    job.copy(
        {
            "gradient-checkpointing": (f"{MODEL}.enable_gradient_checkpointing", False),
            "attn-implementation": (f"{MODEL}.override_config.attn_implementation", None),
            "context-parallel-size": (f"{FSDP}.ulysses_sequence_parallel_size", 1),
        }
    )


def _tracking(job: Migration) -> None:
    trackers = [name for name in ("wandb", "tensorboard") if job.switch(f"use-{name}")]
    job.overrides |= {"trainer.logger": ["console", *trackers], "trainer.export_dtype": "bf16"}
    job.copy({"wandb-group": ("trainer.experiment_name", None)})
    job.copy(
        {
            "wandb-group": ("trainer.wandb.group", None),
            "wandb-host": ("trainer.wandb.host", None),
            "wandb-project": ("trainer.project_name", None),
            "save": ("trainer.default_local_dir", None),
            "save-interval": ("trainer.save_freq", -1),
        }
    )
