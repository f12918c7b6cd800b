"""The text of `--help`: an example and the keys that most jobs need. It imports nothing slow."""

import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import conf
import recipe
from conf.commands import COMMANDS, command

HELP_FLAGS = ("-h", "--help")
_WIDTH = 110
_MODEL = {"actor_rollout_ref.model.path": "A Hugging Face folder or hub id, in place of the one that model= names"}
_ROWS = {"data.train_files": "The rows: parquet, JSON Lines or CSV files, or a hub id"}
_REWARD = {"reward.custom_reward_function.path": "Your Python file with compute_score; reward= has built-in ones"}
_LENGTH = {"data.max_response_length": "The most tokens in a response"}
_FOLDER = {"trainer.default_local_dir": "The run folder, for metrics, checkpoints, the report and the final model"}
_TRAINING_KEYS = {
    **_MODEL,
    **_ROWS,
    "data.val_files": "The rows to validate on",
    **_REWARD,
    "data.train_batch_size": "Prompts in a step",
    "actor_rollout_ref.rollout.n": "Responses to each prompt",
    **_LENGTH,
    "actor_rollout_ref.actor.optim.lr": "The learning rate",
    "trainer.save_freq": "Steps between checkpoints",
    **_FOLDER,
}
_GENERATION_KEYS = {
    "data.output_path": "The new .parquet or .jsonl file to write",
    "actor_rollout_ref.model.path": "A Hugging Face folder or hub id, a run folder, or a checkpoint",
    **_ROWS,
    **_REWARD,
    "actor_rollout_ref.rollout.n": "Responses to each row",
    "actor_rollout_ref.rollout.temperature": "0 is greedy",
    **_LENGTH,
    "generate.split": "train, or val for the validation rows and their sampling",
    "generate.max_pass_rate": "Drop the rows that are solved more often; min_pass_rate is the other bound",
    "generate.output": "rows, sft for each row's best response as a conversation, or pairs",
}
_SFT_KEYS = {
    "model.path": "A Hugging Face folder or hub id",
    **_ROWS,
    "data.val_files": "The rows to validate on",
    "data.messages_key": "The column of conversations",
    "data.max_length": "The most tokens in a conversation",
    "data.train_batch_size": "Rows in a step",
    "optim.lr": "The learning rate",
    "model.lora_rank": "Train LoRA adapters of this rank, instead of all weights",
    "trainer.total_epochs": "Passes over the rows",
    **_FOLDER,
}
_FLAGS = {
    "-m, --multirun": "Sweep over values that are separated by commas",
    "--cfg job --resolve": "Print every key and its value, and run nothing",
    "-sc install=bash": "Print the script for tab completion, to give to `eval`",
}


class Page(NamedTuple):
    example: str
    keys: dict[str, str]
    flags: dict[str, str]
    manual: str


_JOB = "model=qwen3vl_2b data.train_files=train.parquet reward.custom_reward_function.path=reward.py"
PAGES = {
    "train": Page(f"{_JOB} trainer.save_freq=20", _TRAINING_KEYS, _FLAGS, "running"),
    "plan": Page(f"{_JOB} device=gpu", _TRAINING_KEYS, _FLAGS, "plan"),
    "generate": Page(
        f"{_JOB} actor_rollout_ref.rollout.n=8 data.output_path=scored.parquet",
        _GENERATION_KEYS,
        {flag: text for flag, text in _FLAGS.items() if "--multirun" not in flag},
        "generate",
    ),
    "sft": Page(
        "model.path=Qwen/Qwen3-VL-2B-Instruct data.train_files=conversations.parquet optim.lr=1e-5",
        _SFT_KEYS,
        {**_FLAGS, "--print-args": "Print the same job as arguments for the training command"},
        "sft",
    ),
}


def overview(program: str) -> str:
    """Returns the text of `lookonce --help`."""
    commands = _table({name: own.summary for name, own in COMMANDS.items()})
    return (
        f"usage: {program} COMMAND [ARGUMENTS]\n\nReinforcement learning for vision-language models.\n\n"
        f"Commands:\n{commands}\n\n"
        f"To check the install, with a tiny model and no download:\n  {program} train recipe=smoke\n\n"
        f"`{program} COMMAND --help` shows an example and the usual arguments. `{program} --version` gives the version."
    )


def exit_if_help_is_wanted(name: str, arguments: list[str]) -> None:
    """Prints the help of a command that takes a job's keys, and exits as argparse does."""
    if not any(flag in arguments for flag in HELP_FLAGS):
        return
    page, typed = PAGES[name], command(name)
    example = textwrap.wrap(page.example, _WIDTH - len(typed), break_on_hyphens=False, break_long_words=False)
    print(
        f"usage: {typed} [GROUP=CHOICE ...] [KEY=VALUE ...]",
        f"{COMMANDS[name].summary}.",
        f"Example:\n  {typed} " + " \\\n    ".join(example),
        f"The keys that most jobs need:\n{_table(page.keys)}",
        f"Groups and their choices:\n{_table(_groups())}",
        f"Flags:\n{_table(page.flags)}",
        f"docs/{page.manual}.md describes this command, and docs/config-reference.md every key.",
        sep="\n\n",
    )
    sys.exit(0)


def _groups() -> dict[str, str]:
    folders = {file.parent for file in Path(conf.__file__).parent.glob("*/*.yaml")} | {Path(recipe.__file__).parent}
    ordered = sorted(folders, key=lambda folder: folder.name)
    return {folder.name: ", ".join(sorted(file.stem for file in folder.glob("*.yaml"))) for folder in ordered}


def _table(rows: dict[str, str]) -> str:
    width = max(map(len, rows)) + 4
    return "\n".join(
        textwrap.fill(text, _WIDTH, initial_indent=f"  {name}".ljust(width), subsequent_indent=" " * width)
        for name, text in rows.items()
    )
