"""Translates slime's flags and defaults into overrides."""

from pathlib import Path

from trainer.migrate import megatron
from trainer.migrate.migration import Migration
from trainer.migrate.script import Choices, read_script
from trainer.migrate.slime import data, flags, loss, rollout, training

_PROGRAM = r"(.*/)?train\w*\.py"


def translate(text: str, file: Path, choices: Choices) -> Migration:
    job = Migration(read_script(text, _PROGRAM, choices), file.parent)
    job.drop_if_computed(f"{flags.TUNING} {megatron.TUNING}")
    data.model(job)
    data.rows(job)
    updates = training.batches(job)
    rollout.sampling(job)
    rollout.episodes(job)
    loss.reward(job)
    loss.policy(job)
    loss.teacher(job)
    training.backend(job, updates)
    rollout.schedule(job)
    training.tracking(job)
    job.apply(flags.RULES, megatron.RULES)
    return job
