"""Repeating a run from its `config.yaml`, without touching what that run wrote."""

import argparse
from dataclasses import fields
from pathlib import Path

from omegaconf import DictConfig

from conf.schema import Config

_DUMPS = ("rollout_data_dir", "validation_data_dir")


def as_recipe(arguments: list[str]) -> list[str]:
    """Hydra's way of naming a run's config. As the primary config it would replace ours, with the schema and groups."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-path", "-cp", "--config-dir", "-cd", nargs="?")
    parser.add_argument("--config-name", "-cn", nargs="?")
    # argparse would take Hydra's -c for the start of one of those.
    named, rest = parser.parse_known_args(["--cfg" if word == "-c" else word for word in arguments])
    folder = Path(named.config_path or ".").expanduser()
    is_of_a_run = named.config_path and (folder / "manifest.json").exists()
    if not (named.config_name or is_of_a_run):
        return arguments
    file = folder / f"{(named.config_name or 'config').removesuffix('.yaml')}.yaml"
    is_whole = file.is_file() and "defaults:" not in file.read_text(encoding="utf-8", errors="replace").splitlines()
    return [f"recipe={file}", *rest] if is_whole else arguments


def keep_dumps_apart(config: Config, recipe: DictConfig) -> None:
    """If the recipe is a run's config and the run folder is another, the dumps move into that with it."""
    if not {section.name for section in fields(Config)} <= recipe.keys() or "default_local_dir" not in recipe.trainer:
        return
    old, new = Path(recipe.trainer.default_local_dir), Path(config.trainer.default_local_dir)
    for name in _DUMPS if old.resolve() != new.resolve() else ():
        if (saved := recipe.trainer.get(name)) and saved == getattr(config.trainer, name):
            place = Path(saved).relative_to(old) if Path(saved).is_relative_to(old) else name.removesuffix("_dir")
            setattr(config.trainer, name, str(new / place))
