"""LookOnce's commands, and how a message names one."""

import os
from typing import NamedTuple

PROGRAM_VARIABLE = "LOOKONCE_COMMAND"  # How the user calls `lookonce`. It is not set under `python -m`.


class Command(NamedTuple):
    module: str
    summary: str


COMMANDS = {
    "train": Command("trainer.main_ppo", "Train a model"),
    "plan": Command("trainer.plan", "Check a job's layout, memory, data and rewards, with no accelerator or weights"),
    "generate": Command("trainer.generate", "Generate and score responses, to evaluate a model or to filter rows"),
    "sft": Command("trainer.main_sft", "Train on demonstrations, with the keys of verl's SFT trainer"),
    "export": Command("trainer.export", "Write a checkpoint as a Hugging Face folder"),
    "report": Command("trainer.report", "Write a run's report, or compare runs"),
    "migrate": Command("trainer.migrate", "Translate another framework's job into arguments for train"),
}


def command(name: str) -> str:
    """Returns what to type for a command, in the form in which this one was started, since the other may not work."""
    program = os.environ.get(PROGRAM_VARIABLE)
    return f"{program} {name}" if program else f"python -m {COMMANDS[name].module}"
