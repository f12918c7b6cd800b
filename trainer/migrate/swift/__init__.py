"""Translates the flags and defaults of ms-swift 3 and 4 into overrides."""

from pathlib import Path

from trainer.migrate.migration import Migration
from trainer.migrate.script import Choices, commented_command, read_script
from trainer.migrate.swift import rlhf, sft

_SERVER = "swift rollout"


def translate(text: str, file: Path, choices: Choices) -> Migration:
    if sft.is_sft(text):
        job = Migration(read_script(text, sft.PROGRAM, choices), file.parent)
        sft.convert(job)
        return job
    job = Migration(read_script(text, rlhf.PROGRAM, choices), file.parent)
    server = next((command for command in job.script.others if command.runs(_SERVER)), None)
    rlhf.convert(job, choices.swift_version, server or commented_command(text, _SERVER))
    return job
