"""Translates an EasyR1 config, with any overrides of a launch script, into LookOnce's overrides."""

from pathlib import Path

from trainer.migrate.easyr1 import settings
from trainer.migrate.easyr1.reading import read_job
from trainer.migrate.migration import Migration
from trainer.migrate.script import Choices


def translate(text: str, file: Path, choices: Choices) -> Migration:
    job, values = read_job(text, file, choices)
    settings.convert(job, values)
    return job
