"""Translates a GRPO or GKD job of `swift rlhf` or `megatron rlhf`.

ms-swift's batch sizes count responses, where LookOnce's count prompts.
"""

import re
from pathlib import PurePath

from conf.errors import ConfigError
from trainer.migrate import megatron
from trainer.migrate.migration import ACTOR, MODEL, NO_LIMIT, REF, ROLLOUT, Migration
from trainer.migrate.script import Command
from trainer.migrate.swift import backends, common, flags, loss, rewards, rollout

PROGRAM = r"(.*[/.])?rlhf(\.py)?"
_MEGATRON_FLAGS = ("global-batch-size", "micro-batch-size", "tensor-model-parallel-size", "train-iters")
_ONLY_IN = {
    4: ("tuner-type", "mcore-model", "teacher-kl-coef", "gkd-logits-topk", "gym-env", "use-gym-env", "min-p"),
    3: ("train-type", "load-safetensors", "log-interval", "save-interval", "num-infer-workers"),
}
_DEFAULTS = {
    3: "top-k 50, top-p 0.9, and thinking on in Qwen3",
    4: "no top-k, no top-p, and thinking off in Qwen3 and Qwen3.5",
}
_THINKING_SWITCH = re.compile(r"qwen3(\.\d+)?-[\d.]+b(-a[\d.]+b)?(-base)?", re.IGNORECASE)
_NO_THINKING_SWITCH = re.compile(r"qwen2|qwen3-(vl|.*(instruct|thinking))", re.IGNORECASE)


def convert(job: Migration, chosen_version: int | None, server: Command | None) -> None:
    """Adds a job's overrides, notes and problems to the migration. `server` is the file's `swift rollout` command."""
    if (kind := job.literal("rlhf-type") or "grpo") not in ("grpo", "gkd"):  # Its other flags would only add noise.
        raise ConfigError(f"{job.script.flags['rlhf-type']} can be carried over only as one of: grpo, gkd.")
    is_gkd = kind == "gkd"
    is_megatron = job.script.runs(r"megatron rlhf|.*_megatron[/.]rlhf(\.py)?") or (
        not job.script.runs("swift rlhf") and any(name in job.script.flags for name in _MEGATRON_FLAGS)
    )
    job.drop_if_computed(f"{flags.TUNING} {megatron.TUNING}")
    job.set_model("model")
    version = _version(job, chosen_version)
    plugins = rollout.merge_server(job, server)
    is_lora = common.tuning(job, "full" if is_megatron else "lora")
    _data(job, version)
    rewards.convert(job)
    updates = _batches(job, is_gkd, is_megatron)
    rollout.sampling(job, version)
    rollout.engine(job, server, is_megatron)
    if is_gkd:
        loss.gkd(job, is_megatron)
    else:
        loss.grpo(job, updates, has_grpos_defaults=is_megatron and version == 3)
    rollout.episodes(job, plugins)
    loss.teacher(job, is_gkd)
    rollout.schedule(job)
    # Under LoRA the reference is the actor's own model, unless it has the adapter.
    has_reference = _reference(job) or not is_lora
    if is_megatron:
        backends.megatron_trainer(job, updates, is_lora, has_reference, needs_fsdp=is_gkd)
    else:
        backends.transformers_trainer(job, updates, is_lora, has_reference)
    common.tracking(job)
    job.apply(flags.RL, flags.COMMON, *([flags.MEGATRON, megatron.RULES] if is_megatron else []))


def _version(job: Migration, chosen: int | None) -> int:
    """Returns the version of ms-swift whose defaults apply, and notes how it was told."""
    marks = [(version, name) for version, names in _ONLY_IN.items() for name in names if name in job.script.flags]
    if chosen:
        version, cause = chosen, "as you chose"
    elif marks:
        version, cause = marks[0][0], f"going by {job.script.flags[marks[0][1]]}"
    elif re.match(r"qwen3\.\d", common.model_name(job), re.IGNORECASE):
        version, cause = 4, "going by the model"
    else:
        version, cause = 3, "as no flag tells the version"
    job.notes.append(
        f"The defaults are those of ms-swift version {version}, {cause}: {_DEFAULTS[version]}. "
        f"For the other's, add --swift-version {7 - version}."
    )
    return version


def _data(job: Migration, version: int) -> None:
    common.data_files(job)
    common.chat_template(job)
    # These templates have no switch, so ms-swift writes no empty `<think>` block with them.
    has_no_switch = job.text("template") in ("qwen3_thinking", "qwen3_nothinking")
    is_decided = job.has("enable-thinking") or job.has("response-prefix") or has_no_switch
    if version == 4 and not is_decided and _THINKING_SWITCH.fullmatch(common.model_name(job)):
        job.overrides["data.apply_chat_template_kwargs.enable_thinking"] = False
    elif version == 4 and not is_decided and not _NO_THINKING_SWITCH.match(common.model_name(job)):
        job.notes.append("If the model has a thinking switch, ms-swift turns it off. Add --enable_thinking false then.")
    response = job.first("response-length", "max-new-tokens", "max-completion-length")  # In ms-swift's order.
    job.has("max-completion-length")
    job.copy({"max-length": ("data.max_prompt_length", NO_LIMIT), response: ("data.max_response_length", 512)})
    if not job.has("max-length"):
        job.notes.append(
            f"ms-swift takes a prompt as long as the model does. Here data.max_prompt_length is {NO_LIMIT}."
        )
    if job.choice("truncation-strategy", {"left": True, "delete": False}, "left"):
        job.notes.append("ms-swift would cut a prompt that is too long. Here such a row is dropped and counted.")


def _batches(job: Migration, is_gkd: bool, is_megatron: bool) -> int:
    """Translates the device counts and batch sizes, and returns the number of optimizer updates in a step."""
    devices = common.devices(job)
    if is_gkd:
        job.drop({"num-generations": "GKD samples one response to a prompt"})
    n = 1 if is_gkd else job.count("num-generations", 8)
    if is_megatron:
        per_device, per_update = job.count("micro-batch-size", 1), job.count("global-batch-size", 16)
        generated, fix = per_update * job.count("steps-per-generation", 1), "Change --global_batch_size"
    else:
        per_device = job.count("per-device-train-batch-size", 1)
        per_pass = per_device * devices
        # Without the flag, GKD accumulates up to 16 rows, as SFT does.
        accumulation = job.count("gradient-accumulation-steps", -(-16 // per_pass) if is_gkd else 1)
        per_update, generated = per_pass * accumulation, per_pass * job.count("steps-per-generation", accumulation)
        fix = "Set NPROC_PER_NODE in the file, or change --gradient_accumulation_steps"
    generated = job.count("generation-batch-size", generated)
    per_step, epochs = max(generated, per_update), job.count("num-iterations", 1)
    if (per_update % n or per_step % per_update) and not job.has_bad_value:
        job.problems.append(
            f"An update has {per_update} responses on {devices} devices. That must be whole groups of {n}, and divide "
            f"a step's {per_step}. {fix}."
        )
    if epochs > 1 and generated < per_update:
        job.refuse("num-iterations", "would repeat responses within one update. Generate at least an update's worth")
    job.overrides |= {
        "data.train_batch_size": max(1, per_step // n),
        f"{ROLLOUT}.n": n,
        f"{ACTOR}.ppo_mini_batch_size": max(1, per_update // n),
        f"{ACTOR}.ppo_micro_batch_size_per_gpu": per_device,
        f"{ACTOR}.ppo_epochs": epochs,
    }
    return per_step // per_update * epochs


def _reference(job: Migration) -> bool:
    """Translates `--ref_model` and `--ref_adapters`, and returns whether the reference has the adapter."""
    if (path := job.text("ref-model")) and PurePath(path) != PurePath(job.overrides.get(f"{MODEL}.path", "")):
        job.refuse("ref-model", "can be carried over only if --model names the same checkpoint")
    if not (adapters := job.texts("ref-adapters")):
        return False
    own = job.overrides.get(f"{MODEL}.lora_adapter_path")
    if not own or list(map(PurePath, adapters)) != [PurePath(own)]:
        job.refuse("ref-adapters", "can be carried over only if --adapters names the same LoRA adapter")
    job.overrides[f"{REF}.include_adapter"] = True
    return True
