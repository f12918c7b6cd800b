"""The five jobs in tests/workloads/, and composed configs as flat dictionaries."""

from pathlib import Path

from conf.setting import walk
from trainer.cli.compose import compose_runs

WORKLOADS = Path(__file__).parents[1] / "workloads"


def settings_of(*arguments, device="gpu"):
    (config,) = compose_runs([f"device={device}", *arguments])
    return {key: getattr(holder, member.name) for key, holder, member in walk(config)}


def differences(first, second):
    return {key for key in first if first[key] != second[key]}
