"""Translates the flags and defaults of `swift sft` into overrides."""

import re

from trainer.migrate.migration import ACTOR, NO_LIMIT, Migration
from trainer.migrate.swift import backends, common, flags

PROGRAM = r"sft|(.*[/.])?cli[/.]sft|(.*/)?sft\.py"
_COMMAND = r"(?m)^[^#\n]*(\b(swift|megatron)[\s\\]+{0}\s|\bcli[/.]{0}\b|\b{0}\.py\b)"
_LOSS_SCALES = {
    f"{turns}{thoughts}": (turns, bool(thoughts))
    for turns in ("default", "last_round")
    for thoughts in ("", "+ignore_empty_think")
} | {"ignore_empty_think": ("default", True), "last_round_with_ignore_empty_think": ("last_round", True)}


def is_sft(text: str) -> bool:
    """Returns whether a file starts an SFT job and no RL job. Flags without a command are taken for RL's."""
    return bool(re.search(_COMMAND.format("sft"), text)) and not re.search(_COMMAND.format("rlhf"), text)


def convert(job: Migration) -> None:
    """Adds the overrides and notes for a `swift sft` job to the migration."""
    job.drop_if_computed(flags.TUNING)
    job.overrides["algorithm"] = "sft"
    job.set_model("model")
    is_lora = common.tuning(job, "lora")
    _data(job)
    common.chat_template(job)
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
    backends.transformers_trainer(job, updates=1, is_lora=is_lora, has_reference=False)
    common.tracking(job)
    job.apply(flags.SFT, flags.COMMON)


def _data(job: Migration) -> None:
    common.data_files(job)
    common.reply_column(job)
    job.copy({"max-length": ("data.max_length", NO_LIMIT)})
    if not job.has("max-length"):
        job.notes.append(f"ms-swift takes a row as long as the model does. Here data.max_length is {NO_LIMIT}.")
    if job.choice("truncation-strategy", {"delete": False, "left": True, "right": True}, "delete"):
        job.notes.append("ms-swift would cut a conversation that is too long. Here such a row is dropped and counted.")


def _batches(job: Migration) -> None:
    devices = common.devices(job)
    per_device, sequence_ranks = job.count("per-device-train-batch-size", 1), job.count("sequence-parallel-size", 1)
    per_pass = per_device * max(1, devices // sequence_ranks)
    # Without the flag, ms-swift accumulates up to 16 rows.
    accumulation = job.count("gradient-accumulation-steps", -(-16 // (per_device * devices)))
    job.overrides |= {
        "data.train_batch_size": per_pass * accumulation,
        f"{ACTOR}.ppo_micro_batch_size_per_gpu": per_device,
    }
