"""Rewrites the arguments that only verl has, and records what became of them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from conf.errors import ConfigError, ResourceUnavailable
from conf.schema import Config
from trainer.cli.overrides import GROUPS, canonical, holds_keys, is_flag, is_setting, read_value, refuses_null
from trainer.cli.verl.asynchronous import ASYNC_DEFAULTS, FULLY_ASYNC_KEYS, rewrite_fully_async
from trainer.cli.verl.config_file import FULLY_ASYNC, ONE_STEP_OFF, PPO, take_config
from trainer.cli.verl.keys import VerlKeys, entry_for

_ROLLOUT, _ESTIMATOR = "actor_rollout_ref.rollout", "algorithm.adv_estimator"
_PYTHON = "ray_kwargs.ray_init.runtime_env.py_executable"
# verl's scripts start their workers in verl's own uv workspace. Any other interpreter is left to Ray.
_VERLS_UV = re.compile(r"""['"]?uv .*--all-packages|null$""")
_OWN_PYTHON = VerlKeys(_PYTHON, "it names verl's own uv workspace, and the workers run in the driver's Python")
_REWARD_KEYS = re.compile(r"reward($|\.(functions|custom_reward_function\.path|reward_model\.enable))")


@dataclass
class Command:
    """A command line in LookOnce's own keys."""

    arguments: list[str] = field(default_factory=list)
    dropped: dict[str, tuple[Any, VerlKeys]] = field(default_factory=dict)  # By key: its value and why it is dropped.
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    absent_config: ResourceUnavailable | None = None  # Only a plan goes on without the file.

    @property
    def typed(self) -> set[str]:
        """The keys that the arguments set."""
        return {word.partition("=")[0] for word in self.arguments}

    def disagreements(self, config: Config) -> Iterator[str]:
        """Yields a message for each dropped key whose value asks for another job than `config` is."""
        for key, (value, entry) in self.dropped.items():
            if entry.agrees and not entry.agrees(key, value, config):
                yield _refusal(key, entry)


def read_command(arguments: list[str]) -> Command:
    """Returns the command without verl's own keys and configs."""
    if "-sc" in arguments or "--shell-completion" in arguments:
        return Command(arguments)
    named, rest = take_config(arguments)
    command, typed = Command(absent_config=named.absent), dict[str, str]()
    words = [*named.arguments, *(word for word in rest if not is_flag(word))]
    for written, _, value in (word.lstrip("+").partition("=") for word in words):
        key = _renamed(canonical(written), value)
        if written == "model_engine":
            value = re.sub(r"\bdp\b", "fsdp2", value)
        elif value == "null" and key != written and refuses_null(key):
            continue  # Under one of verl's older spellings, null leaves the key as it is.
        earlier = typed.pop(key, None)  # The last of a repeated key counts, in its place.
        if earlier and "{" in (earlier[0], value[:1]) and (holds_keys(key) or is_setting(key)):
            command.arguments.append(f"{key}={earlier}")  # Hydra merges a dictionary with what it follows.
        typed[key] = value
    trainer = FULLY_ASYNC if typed.keys() & set(FULLY_ASYNC_KEYS) else named.trainer
    if trainer == FULLY_ASYNC:
        try:
            command.warnings.append(rewrite_fully_async(typed))
        except ConfigError as error:
            command.problems.append(str(error))
            typed = {key: value for key, value in typed.items() if key not in FULLY_ASYNC_KEYS}
    _drop_verls_keys(typed, command)
    defaults = _verls_defaults(typed, trainer)
    if trainer:
        typed = defaults | typed
    elif not named.absent:
        command.warnings += _unnamed_config_warnings(typed, defaults, rest)
    command.arguments += [*map("=".join, typed.items()), *filter(is_flag, rest)]
    return command


def _renamed(key: str, value: str) -> str:
    """Returns our name for the keys that mean one of ours only at some values."""
    if key == "data.seed" and value != "null":
        return "trainer.seed"
    if key == f"{_ROLLOUT}.enable_sleep_mode" and read_value(value) is False:
        return f"{_ROLLOUT}.free_cache_engine"
    return "strategy" if key == "model_engine" else key


def _drop_verls_keys(typed: dict[str, str], command: Command) -> None:
    """Moves the keys that the table has from `typed` to the command's `dropped` or `problems`."""
    for key, text in list(typed.items()):
        if key == _PYTHON:
            entry = _OWN_PYTHON if _VERLS_UV.match(text) else None
        else:
            entry = None if is_setting(key) or key in GROUPS else entry_for(key)
        if entry:
            value = read_value(typed.pop(key))
            if entry.values is None or value in entry.values:
                command.dropped[key] = value, entry
            else:
                command.problems.append(_refusal(key, entry))


def _refusal(key: str, entry: VerlKeys) -> str:
    """The value is not shown, since it may hold a secret."""
    return f"{key} is not supported at this value: {entry.reason}. {entry.instead}"


def _verls_defaults(typed: dict[str, str], trainer: str | None) -> dict[str, str]:
    """Returns those of verl's defaults that make another job than ours, unless a key, group or recipe sets them."""
    defaults = dict(ASYNC_DEFAULTS) if trainer in (ONE_STEP_OFF, FULLY_ASYNC) else {}
    if "rollout_correction" in typed:
        defaults.pop("algorithm.rollout_correction.bypass_mode", None)
    if not typed.keys() & {"recipe", "algorithm"}:
        defaults |= {_ESTIMATOR: "gae", f"{_ROLLOUT}.n": "1"}
        if read_value(typed.get(f"{_ROLLOUT}.val_kwargs.do_sample", "false")):
            defaults[f"{_ROLLOUT}.val_kwargs.temperature"] = "0"
        if read_value(typed.get("algorithm.filter_groups.enable", "false")):
            defaults["algorithm.filter_groups.max_num_gen_batches"] = "0"
        is_megatron = "megatron" in (typed.get("strategy"), typed.get("actor_rollout_ref.actor.strategy"))
        if is_megatron and read_value(typed.get("actor_rollout_ref.model.lora_rank", "0")):
            defaults["actor_rollout_ref.model.lora_alpha"] = "32"
        has_reward = any(_REWARD_KEYS.match(key) and read_value(value) for key, value in typed.items())
        if trainer and not has_reward:
            defaults["reward"] = "data_source"
    return {key: value for key, value in defaults.items() if key not in typed}


def _unnamed_config_warnings(typed: dict[str, str], defaults: dict[str, str], words: list[str]) -> Iterator[str]:
    """Warns if a command reads like one of verl's, and verl would make another job of it."""
    is_verls = _ESTIMATOR in typed or "critic.model.path" in typed
    if is_verls and defaults and not typed.keys() & (set(GROUPS) - {"device", "strategy"}):
        yield (
            f"Keys that are not set have LookOnce's defaults. verl's are {' '.join(map('='.join, defaults.items()))}; "
            f"for those, add --config-name {PPO}_trainer."
        )
    if any(word.startswith("rollout.nnodes=") for word in words) and "trainer.v1.trainer_mode" not in typed:
        yield (
            "This job generates and trains in turn. For verl's one_step_off_policy trainer, add "
            f"--config-name {ONE_STEP_OFF}_trainer."
        )
