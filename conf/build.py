"""Turns the config that Hydra composed into the typed `Config`, and rejects values that cannot work."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from conf.conflicts import conflicts, has_blocking_conflicts
from conf.errors import ConfigError
from conf.file_spec import FileSpec
from conf.schema import Config
from conf.setting import MODULE_PREFIX, split_import_path, walk

SCHEMA = OmegaConf.structured(Config)


def build_config(composed: DictConfig, defer_conflicts: bool = False) -> Config:
    """Returns the typed config with absolute paths, or raises a `ConfigError` that lists the invalid settings.

    With `defer_conflicts`, conflicts between keys are left to the preflight checks, unless they would keep those checks
    from running.
    """
    config = cast(Config, OmegaConf.to_object(OmegaConf.merge(SCHEMA, composed)))
    config.data.train_files = _as_list(config.data.train_files)
    config.data.val_files = _as_list(config.data.val_files)
    _make_paths_absolute(config)
    problems = list(_invalid_values(config))
    if not problems and (not defer_conflicts or has_blocking_conflicts(config)):
        problems = list(conflicts(config))
    if problems:
        raise ConfigError("\n".join(problems))
    return config


def _as_list(files: Any) -> list[str]:
    """Normalizes a file, a list of files or a dictionary of named files to a list of absolute file specs."""
    if isinstance(files, dict):
        files = [f"{name}={file}" for name, named in files.items() for file in _as_list(named)]
    entries = files if isinstance(files, list) else [files] if files else []
    if entries == [""]:  # A script's unset variable. An empty path would mean the working folder.
        return []
    if "" in entries:
        raise ConfigError("A list of data files has an empty entry. Remove it, or name its file.")
    return [str(FileSpec.parse(str(entry)).absolute()) for entry in entries]


def _make_paths_absolute(config: Config) -> None:
    """Makes every path in the config absolute, since workers in an existing cluster have another working folder."""

    def absolute(path: str) -> str:
        return path if path.startswith(MODULE_PREFIX) else os.path.abspath(os.path.expanduser(path))

    def with_absolute_file(name: str) -> str:
        """Takes `file.py` or `file.py:name`. Any other name is a built-in's or a module's, and stays as it is."""
        if name.endswith(".py"):
            return absolute(name)
        located = split_import_path(name)
        return f"{absolute(located[0])}:{located[1]}" if located else name

    for _, holder, member in walk(config):
        value, rule = getattr(holder, member.name), member.metadata["rule"]
        if rule.is_path and value:
            setattr(holder, member.name, list(map(absolute, value)) if isinstance(value, list) else absolute(value))
        elif rule.or_import_path and value and (located := split_import_path(value)):
            setattr(holder, member.name, f"{absolute(located[0])}:{located[1]}")
    turns = config.actor_rollout_ref.rollout.multi_turn
    config.reward.functions = list(map(with_absolute_file, config.reward.functions))
    turns.tools = list(map(with_absolute_file, turns.tools))
    turns.environment = turns.environment and with_absolute_file(turns.environment)
    models = (config.actor_rollout_ref.model, "path"), (config.critic.model, "path")
    holders = [(vars(model), name) for model, name in (*models, (config.reward.reward_model, "model_path"))]
    for model, name in (*holders, *((teacher, "model_path") for teacher in config.distillation.teachers.values())):
        # A path that does not look local may be a hub id, and stays as it is.
        if (path := str(model.get(name) or "")) and (path.startswith((".", "~")) or os.path.exists(path)):
            model[name] = absolute(path)
    actor, trainer = config.actor_rollout_ref.model, config.trainer
    if trainer.cold_start and Path(actor.path).name == "final":  # It is a folder even before SFT has written it.
        actor.path = absolute(actor.path)
    if trainer.cold_start and trainer.cold_start.lower().endswith((".yaml", ".yml")):
        trainer.cold_start = absolute(trainer.cold_start)


def _invalid_values(config: Config) -> Iterator[str]:
    """Yields a message for each key whose value is outside its choices or range."""
    for key, holder, member in walk(config):
        value = getattr(holder, member.name)
        if key == "actor_rollout_ref.rollout.temperature" and value == 0 and config.data.output_path:
            continue  # Only training divides by it. Generation alone is then greedy.
        if expected := member.metadata["rule"].unmet_by(value):
            shown = "" if isinstance(value, dict) else f"={value}"  # Free-form keywords may hold secrets.
            yield f"{key}{shown} is not allowed. Make it {expected}."
