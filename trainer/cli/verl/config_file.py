"""Resolves `--config-name` and `--config-path` where they name one of verl's configs, or a file that extends one."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import OmegaConf

from conf.errors import ConfigError, ResourceUnavailable, suggest
from conf.saved import flat
from trainer.cli.recipe_file import load_recipe

PPO, ONE_STEP_OFF, FULLY_ASYNC = "ppo", "one_step_off_ppo", "fully_async_ppo"
# Maps the name of each of verl's configs to its trainer, and to the arguments that it implies.
_BUILT_IN = {
    f"{trainer}{backend}_trainer": (trainer, arguments)
    for trainer in (PPO, ONE_STEP_OFF, FULLY_ASYNC)
    for backend, arguments in (("", []), ("_megatron", ["strategy=megatron"]))
}


@dataclass
class NamedConfig:
    """What the named config stands for."""

    trainer: str | None = None  # None if the command names none of verl's configs.
    arguments: list[str] = field(default_factory=list)  # The config's settings, which the typed ones override.
    absent: ResourceUnavailable | None = None


def take_config(arguments: list[str]) -> tuple[NamedConfig, list[str]]:
    """Returns the config that the flags name, and the other arguments. Flags for a config of LookOnce's stay."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-path", "-cp", nargs="?")
    parser.add_argument("--config-dir", "-cd", nargs="?")
    parser.add_argument("--config-name", "-cn", nargs="?")
    # argparse would take Hydra's -c for an abbreviation of -cp, -cd or -cn.
    named, rest = parser.parse_known_args(["--cfg" if word == "-c" else word for word in arguments])
    name = (named.config_name or "config").removesuffix(".yaml")
    folders = [Path(folder).expanduser() for folder in (named.config_path, named.config_dir) if folder]
    files = [folder / f"{name}.yaml" for folder in folders or [Path()]]
    file = next(filter(Path.is_file, files), files[0])
    if name == "config" and not (folders and file.is_file()):
        return NamedConfig(), arguments
    if named.config_dir:  # It may hold further choices for the groups.
        rest += ["--config-dir", named.config_dir]
    if name not in _BUILT_IN and not file.is_file():
        message = (
            f"There is no config {file}.{suggest(name, _BUILT_IN)} Set --config-path to its folder, from the working "
            f"directory, or name one of verl's: {', '.join(_BUILT_IN)}."
        )
        return NamedConfig(absent=ResourceUnavailable(message)), rest
    config = _load(name, file.parent, ())
    return (config, rest) if config.trainer else (NamedConfig(), arguments)


def _load(name: str, folder: Path, parents: tuple[Path, ...]) -> NamedConfig:
    """Follows a config's `defaults` list. `parents` are the files that led to it."""
    file = folder / f"{name}.yaml"
    if file in parents or not file.is_file():
        trainer, implied = _BUILT_IN.get(name, (None, []))
        return NamedConfig(trainer, list(implied))
    values: Any = OmegaConf.to_container(load_recipe(file))
    values.pop("hydra", None)  # It says where verl's own configs are.
    defaults = values.pop("defaults", None)
    entries = defaults if isinstance(defaults, list) else []
    config, unknown = NamedConfig(), []
    for entry in entries if "_self_" in entries else [*entries, "_self_"]:
        if entry == "_self_":
            config.arguments += _as_arguments(values)
        elif isinstance(entry, dict) and list(entry) in (["override model_engine"], ["override /model_engine"]):
            config.arguments.append(f"model_engine={next(iter(entry.values()))}")
        elif isinstance(entry, str) and (base := entry.lstrip("/").removesuffix(".yaml")):
            if base not in _BUILT_IN and not (folder / f"{base}.yaml").is_file():
                unknown.append(entry)
            parent = _load(base, folder, (*parents, file))
            config.trainer = parent.trainer or config.trainer
            config.arguments += parent.arguments
        else:
            unknown.append(entry)
    if unknown and (config.trainer or name in _BUILT_IN):
        raise ConfigError(
            f"Cannot follow {unknown[0]} in the defaults of {file}. Start from `- ppo_trainer`, and write the keys "
            "that differ from it."
        )
    return config


def _as_arguments(values: dict[str, Any]) -> Iterator[str]:
    return (f"{key}={_as_hydra(value)}" for key, value in flat(values) if not key.endswith("._target_"))


def _as_hydra(value: Any) -> str:
    """Writes a YAML value in Hydra's syntax for overrides."""
    if isinstance(value, list):
        return f"[{','.join(map(_as_hydra, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_as_hydra(item)}" for name, item in value.items()) + "}"
    if isinstance(value, str):
        return QuotedString(value, Quote.single).with_quotes()
    return "null" if value is None else str(value)
