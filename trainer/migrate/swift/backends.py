"""Translates the optimizer, memory and interval flags of ms-swift's two trainers: Transformers' and Megatron's.

ms-swift's steps are optimizer updates. A step of LookOnce may have several updates.
"""

import math

from trainer.migrate import megatron
from trainer.migrate.megatron import MEGATRON
from trainer.migrate.migration import FSDP, MODEL, OPTIM, REF, Migration
from trainer.migrate.swift import common

_STAGES = ("zero0", "zero1", "zero2", "zero3", "zero2_offload", "zero3_offload")
_SCHEDULES = {
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "linear": "linear",
    "constant": "constant",
    "constant_with_warmup": "constant",
}


def transformers_trainer(job: Migration, updates: int, is_lora: bool, has_reference: bool) -> None:
    """Translates a job of `swift rlhf` or `swift sft`, which has `updates` optimizer updates in a step."""
    _optimizer(job, updates, is_lora)
    _fsdp(job, has_reference)
    job.copy({"num-train-epochs": ("trainer.total_epochs", 3)})
    if (steps := _steps(job, "max-steps", 0, updates)) > 0:
        job.overrides["trainer.total_training_steps"] = steps
    _early_stop(job, has_max_steps=steps > 0)
    _intervals(job, updates)


def _early_stop(job: Migration, has_max_steps: bool) -> None:
    """Translates `--max_epochs`, which stops a run but leaves its schedule as long as it was."""
    if not (last := job.count("max-epochs", 0)):
        return
    is_constant = job.overrides[f"{OPTIM}.lr_scheduler_type"] == "constant"
    if not has_max_steps and last >= job.number("num-train-epochs", 3):
        job.note("max-epochs", "is dropped: the run has no more epochs than that")
    elif not has_max_steps and is_constant and not job.overrides.get(f"{OPTIM}.lr_warmup_steps_ratio"):
        job.overrides["trainer.total_epochs"] = last
    else:
        job.refuse(
            "max-epochs", "may stop the run before its schedule ends. Give only --num_train_epochs or --max_steps"
        )


def megatron_trainer(job: Migration, updates: int, is_lora: bool, has_reference: bool, needs_fsdp: bool) -> None:
    """Translates a job of `megatron rlhf`. With `needs_fsdp`, its loss is one that only FSDP2 computes here."""
    megatron.schedule(job, updates, lr=1e-4 if is_lora else 1e-5, style="cosine", weight_decay=0.1, beta2=0.95)
    if needs_fsdp:
        job.notes.append("GKD's loss needs a token's logits on one rank, so this job trains with FSDP2.")
        job.drop(
            {f"*-parallel-size attention-* *optimizer-*offload* recompute-* {megatron.TUNING}": "it is Megatron's"}
        )
        _fsdp(job, has_reference)
        job.overrides[f"{FSDP}.reshard_after_forward"] = True
    else:
        _megatron(job, is_lora, has_reference)
    if job.has(epochs := job.first("num-train-epochs", "max-epochs")):
        job.copy({epochs: ("trainer.total_epochs", None)})
        job.drop({"train-iters": "ms-swift works it out anew from the number of epochs"})
    elif (steps := _steps(job, "train-iters", 0, updates)) > 0:
        job.overrides["trainer.total_training_steps"] = steps
    else:
        job.notes.append("Nothing in the file gives trainer.total_epochs. Set it, or LookOnce's default applies.")
    _intervals(job, updates)


def _optimizer(job: Migration, updates: int, is_lora: bool) -> None:
    job.overrides[f"{OPTIM}.betas"] = [job.number("adam-beta1", 0.9), job.number("adam-beta2", 0.95)]
    job.overrides[f"{OPTIM}.lr_scheduler_type"] = job.choice("lr-scheduler-type", _SCHEDULES, "cosine")
    lr = 1e-4 if is_lora else 1e-5
    job.copy(
        {
            "learning-rate": (f"{OPTIM}.lr", lr),
            "weight-decay": (f"{OPTIM}.weight_decay", 0.1),
            "max-grad-norm": (f"{OPTIM}.clip_grad", 1.0),
        }
    )
    match job.mapping("lr-scheduler-kwargs", '{"min_lr": 1e-7}'):
        case {"min_lr_rate": float(ratio) | int(ratio), **rest} if not rest:
            job.overrides[f"{OPTIM}.min_lr_ratio"] = ratio
        case {"min_lr": float(least) | int(least), **rest} if not rest and (peak := job.number("learning-rate", lr)):
            job.overrides[f"{OPTIM}.min_lr_ratio"] = least / peak
        case keywords if keywords:
            job.refuse("lr-scheduler-kwargs", "can be carried over only with min_lr or min_lr_rate")
    # LookOnce's `constant` has a warm-up, like Transformers' `constant_with_warmup`. Transformers' `constant` has none.
    if job.text("lr-scheduler-type") == "constant":
        job.drop({"warmup-ratio warmup-steps": "ms-swift's constant schedule has no warm-up"})
        return
    job.copy({"warmup-ratio": (f"{OPTIM}.lr_warmup_steps_ratio", 0.0)})
    if 0 < (share := job.number("warmup-steps", 0)) < 1:
        job.overrides[f"{OPTIM}.lr_warmup_steps_ratio"] = share
    elif (steps := _steps(job, "warmup-steps", 0, updates)) > 0:
        job.overrides[f"{OPTIM}.lr_warmup_steps"] = steps


def _fsdp(job: Migration, has_reference: bool) -> None:
    """Translates the DeepSpeed stage, offloading and the other memory settings to FSDP2's."""
    stage = job.text("deepspeed") or ("zero3" if job.has("fsdp") else "zero0")
    if stage not in _STAGES:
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
            "full-determinism": (f"{FSDP}.full_determinism", None),
        }
    )
    if has_reference:
        job.copy({"offload-model": (f"{REF}.fsdp_config.param_offload", False)})
    common.dtype(job, f"{FSDP}.mixed_precision.param_dtype")
    if kernel := job.text("attn-impl"):
        name = "flash_attention_2" if kernel == "flash_attn" else kernel
        job.overrides[f"{MODEL}.override_config.attn_implementation"] = name


def _megatron(job: Migration, is_lora: bool, has_reference: bool) -> None:
    megatron.layout(job)
    common.dtype(job, f"{MEGATRON}.dtype")
    job.copy(
        {
            "expert-tensor-parallel-size": (f"{MEGATRON}.expert_tensor_parallel_size", 1),
            "offload-optimizer": (f"{MEGATRON}.optimizer_offload", False),
        }
    )
    for key in (f"{MEGATRON}.param_offload", f"{MEGATRON}.grad_offload"):
        job.copy({"offload-model": (key, False)})
    if has_reference:
        job.copy({"offload-model": (f"{REF}.megatron.param_offload", False)})
    recomputes = job.choice("recompute-granularity", {"full": True, "selective": None, "none": False}, "selective")
    if recomputes is None:
        job.note("recompute-granularity", "is left to the plan, which chooses how many whole layers to recompute")
    else:
        job.overrides[f"{MODEL}.enable_gradient_checkpointing"] = recomputes
    if is_lora and job.overrides[f"{MEGATRON}.expert_model_parallel_size"] != 1:
        job.notes.append("ms-swift's Megatron trainer also adapts the experts. Here experts take no LoRA adapter.")


def _steps(job: Migration, name: str, default: float, updates: int) -> int:
    """Returns a flag's number of updates as a number of steps, or -1 if it is not positive."""
    given = job.number(name, default)
    if 0 < given < 1:
        job.refuse(name, "is a share of the run, whose length the rows decide. Give steps")
    return math.ceil(given / updates) if given > 0 else -1


def _intervals(job: Migration, updates: int) -> None:
    """Translates the save, validation and logging intervals into steps."""
    job.copy({"save-total-limit": ("trainer.max_actor_ckpt_to_keep", None)})
    strategy, interval = "steps", 500.0
    # The evaluation strategy and interval default to those of saving.
    for name, key in (("save", "trainer.save_freq"), ("eval", "trainer.test_freq")):
        strategy = job.choice(f"{name}-strategy", {option: option for option in ("steps", "epoch", "no")}, strategy)
        flag = job.first(f"{name}-steps", f"{name}-interval")
        every = _steps(job, flag, interval, updates)
        interval = max(job.number(flag, interval), 1)
        job.overrides[key] = -1 if strategy == "no" else every
        if strategy == "epoch":
            job.notes.append(
                f"{key} counts steps, and is {every}. For once an epoch, set it to the plan's steps an epoch."
            )
    job.overrides["trainer.val_before_train"] = job.switch("eval-on-start")
    job.overrides["trainer.log_freq"] = max(_steps(job, job.first("logging-steps", "log-interval"), 5, updates), 1)
