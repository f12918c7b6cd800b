"""Translates slime's flags for batches, devices, the training backend and tracking.

slime's global batch size counts responses and its warm-up counts optimizer updates. LookOnce counts prompts and steps.
"""

from trainer.migrate import megatron
from trainer.migrate.megatron import MEGATRON
from trainer.migrate.migration import ACTOR, FSDP, MODEL, OPTIM, REF, ROLLOUT, Migration


def batches(job: Migration) -> int:
    """Translates the batch sizes and the run's length, and returns the number of optimizer updates in a step."""
    prompts, n = job.count("rollout-batch-size", 0), job.count("n-samples-per-prompt", 1)
    updates = job.count("num-steps-per-rollout", 1)
    per_update = job.count("global-batch-size", 0) or prompts * n / updates
    if (per_update % n or (prompts and prompts * n % per_update)) and not job.has_bad_value:
        job.problems.append(
            f"An update of {per_update:g} responses must hold whole groups of {n}, and divide a step's {prompts * n}. "
            "Change --global-batch-size."
        )
    job.overrides[f"{ROLLOUT}.n"] = n
    sizes = {"data.train_batch_size": prompts, f"{ACTOR}.ppo_mini_batch_size": int(per_update // n)}
    job.overrides |= {key: size for key, size in sizes.items() if size}
    micro_batch = None if job.has("use-dynamic-batch-size") else 1
    job.copy(
        {
            "num-rollout": ("trainer.total_training_steps", None),
            "num-epoch": ("trainer.total_epochs", None),
            "use-dynamic-batch-size": (f"{ACTOR}.use_dynamic_bsz", False),
            "max-tokens-per-gpu": (f"{ACTOR}.ppo_max_token_len_per_gpu", None),
            "log-probs-max-tokens-per-gpu": (f"{ROLLOUT}.log_prob_max_token_len_per_gpu", None),
            "micro-batch-size": (f"{ACTOR}.ppo_micro_batch_size_per_gpu", micro_batch),
        }
    )
    return max(1, int(prompts * n // per_update)) if prompts else updates


def backend(job: Migration, updates: int) -> None:
    """Translates the devices, the layout and the optimizer, whose defaults in slime depend on the backend."""
    is_megatron = job.choice("train-backend", {"megatron": True, "fsdp": False}, "megatron")
    style, decay, beta2 = ("linear", 0.01, 0.999) if is_megatron else ("constant", 0.0, 0.95)
    megatron.schedule(job, updates, lr=1e-6, style=style, weight_decay=decay, beta2=beta2)
    if job.overrides["algorithm.adv_estimator"] == "gae":  # slime's critic has the actor's optimizer.
        for key, value in list(job.overrides.items()):
            if key.startswith(f"{OPTIM}."):
                job.overrides.setdefault(key.replace(ACTOR, "critic"), value)
    offloads = _placement(job)
    (_megatron if is_megatron else _fsdp)(job, offloads)


def _placement(job: Migration) -> bool:
    """Translates the GPU counts, and returns whether the trainer offloads while a colocated engine generates."""
    job.copy({"actor-num-nodes": ("trainer.nnodes", 1), "actor-num-gpus-per-node": ("trainer.n_gpus_per_node", 8)})
    colocated = job.overrides["actor_rollout_ref.hybrid_engine"] = job.switch("colocate")
    if colocated:
        job.drop({"rollout-num-gpus num-gpus-per-node": "a colocated engine has the actor's devices"})
    elif devices := job.count("rollout-num-gpus", 0):
        per_node = min(devices, job.count("num-gpus-per-node", 8))
        if devices % per_node:
            job.refuse("rollout-num-gpus", f"does not fill nodes of {per_node} GPUs. Change it")
        job.overrides |= {f"{ROLLOUT}.nnodes": devices // per_node, f"{ROLLOUT}.n_gpus_per_node": per_node}
    return colocated and not job.switch("no-offload-train")


def _megatron(job: Migration, offloads: bool) -> None:
    megatron.layout(job)
    # Megatron splits each expert as it splits the other layers, unless told otherwise.
    has_experts = "num-experts" in job.script.flags or job.overrides[f"{MEGATRON}.expert_model_parallel_size"] != 1
    default = job.overrides[f"{MEGATRON}.tensor_model_parallel_size"] if has_experts else 1
    job.copy({"expert-tensor-parallel-size": (f"{MEGATRON}.expert_tensor_parallel_size", default)})
    job.overrides |= {f"{MEGATRON}.{part}_offload": offloads for part in ("param", "grad", "optimizer")}
    if job.overrides.get("distillation.enabled"):  # slime's teacher borrows the actor's memory, and ours needs its own.
        job.overrides[f"{MEGATRON}.grad_offload"] = True
    job.overrides[f"{REF}.megatron.param_offload"] = True
    job.overrides[f"{MODEL}.enable_gradient_checkpointing"] = job.has("recompute-granularity")
    if not job.choice("recompute-granularity", {"full": True, "selective": False}, "full"):
        job.note("recompute-granularity", "becomes full: layers are recomputed whole")
    if job.switch("fp16"):
        job.overrides[f"{MEGATRON}.dtype"] = "fp16"


def _fsdp(job: Migration, offloads: bool) -> None:
    job.overrides |= {"strategy": "fsdp2", f"{FSDP}.fsdp_size": -1, f"{REF}.fsdp_config.param_offload": True}
    job.overrides |= {f"{FSDP}.{part}_offload": offloads for part in ("param", "optimizer")}
    job.copy(
        {
            "gradient-checkpointing": (f"{MODEL}.enable_gradient_checkpointing", False),
            "attn-implementation": (f"{MODEL}.override_config.attn_implementation", None),
            "context-parallel-size": (f"{FSDP}.ulysses_sequence_parallel_size", 1),
            "fsdp-cpu-offload": (f"{FSDP}.offload_policy", None),
            "deterministic-mode": (f"{FSDP}.full_determinism", None),
        }
    )
    if job.switch("fp16"):
        job.overrides[f"{FSDP}.mixed_precision.param_dtype"] = "fp16"


def tracking(job: Migration) -> None:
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
