"""Translates the flags and defaults of `swift sft` into overrides."""

import re

from conf.errors import ConfigError
from trainer.migrate import swift
from trainer.migrate.migration import ACTOR, NO_LIMIT, Migration

PROGRAM = r"sft|(.*[/.])?cli[/.]sft|(.*/)?sft\.py"
_COMMAND = r"(?m)^[^#\n]*(\b(swift|megatron)[\s\\]+{0}\s|\bcli[/.]{0}\b|\b{0}\.py\b)"
_LOSS_SCALES = {
    f"{turns}{thoughts}": (turns, bool(thoughts))
    for turns in ("default", "last_round")
    for thoughts in ("", "+ignore_empty_think")
} | {"ignore_empty_think": ("default", True), "last_round_with_ignore_empty_think": ("last_round", True)}
# These change what is learnt, so a job that has one is not this job without it.
_NOT_CARRIED = {
    "global-batch-size micro-batch-size": "belongs to `megatron sft`, whose defaults differ. Give a `swift sft` job",
    "vit-lr aligner-lr": "cannot be carried over: all parts train at one rate. Remove it, or freeze that part",
    "loss-type": "cannot be carried over: the loss is cross-entropy. Remove it",
    "agent-template": "cannot be carried over: the chat template writes tools and calls. Remove it",
    "new-special-tokens modules-to-save": "cannot be carried over. Remove it",
}
_DROPPED = {
    "packing packing-length": "an update has a fixed number of rows, where packing would give it more",
    "lazy-tokenize streaming": "rows are always encoded as they are needed",
    "use-liger-kernel use-logits-to-keep": "logits exist only where there is loss, a chunk at a time",
    "save-only-model": "a checkpoint can always be resumed, and final/ has only the model",
}


def is_sft(text: str) -> bool:
    """Returns whether a file starts an SFT job and no RL job. Flags without a command are taken for RL's."""
    return bool(re.search(_COMMAND.format("sft"), text)) and not re.search(_COMMAND.format("rlhf"), text)


def convert(job: Migration) -> None:
    """Adds the overrides and notes for a `swift sft` job to the migration."""
    for names, problem in _NOT_CARRIED.items():
        for name in filter(job.has, names.split()):
            raise ConfigError(f"{job.script.flags[name]} {problem}.")
    job.choice("task-type", {"causal_lm": None}, "causal_lm")
    job.choice("use-chat-template", {"true": None}, "true")
    job.overrides["algorithm"] = "sft"
    job.set_model("model")
    is_lora = swift.tuning(job)
    _data(job)
    swift.chat_template(job)
    _batches(job)
    turns, ignores_empty_think = job.choice("loss-scale", _LOSS_SCALES, "default")
    job.overrides |= {
        "algorithm.sft.turns": "all" if turns == "default" else turns,
        "algorithm.sft.ignore_empty_think": ignores_empty_think,
        "algorithm.sft.use_dft_loss": job.switch("enable-dft-loss"),
    }
    if not job.has("loss-scale"):
        job.notes.append(
            "For a model with a thinking switch, ms-swift puts no loss on an empty <think> block. For the same, set "
            "algorithm.sft.ignore_empty_think=true."
        )
    swift.optimizer(job, is_lora)
    swift.memory(job, has_reference=False)
    swift.intervals(job, updates=1)
    swift.constant_lr(job)
    swift.tracking(job)
    job.drop(_DROPPED | swift.DROPPED)


def _data(job: Migration) -> None:
    swift.data_files(job)
    job.copy({"max-length": ("data.max_length", NO_LIMIT)})
    if not job.has("max-length"):
        job.notes.append(f"ms-swift takes a row as long as the model does. Here data.max_length is {NO_LIMIT}.")
    if job.choice("truncation-strategy", {"delete": False, "left": True, "right": True}, "delete"):
        job.notes.append("ms-swift would cut a conversation that is too long. Here such a row is dropped and counted.")


def _batches(job: Migration) -> None:
    nodes, per_node = swift.devices(job)
    per_device, sequence_ranks = job.count("per-device-train-batch-size", 1), job.count("sequence-parallel-size", 1)
    per_pass = per_device * max(1, nodes * per_node // sequence_ranks)
    # Without the flag, ms-swift accumulates up to 16 rows.
    accumulation = job.count("gradient-accumulation-steps", -(-16 // (per_device * nodes * per_node)))
    job.overrides |= {
        "data.train_batch_size": per_pass * accumulation,
        f"{ACTOR}.ppo_micro_batch_size_per_gpu": per_device,
    }
