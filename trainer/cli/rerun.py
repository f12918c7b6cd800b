"""Supports repeating a run from its saved `config.yaml`, without overwriting what that run wrote."""

import argparse
from pathlib import Path

from omegaconf import DictConfig

from conf.schema import Config
from conf.text_files import decode

_DUMPS = ("rollout_data_dir", "validation_data_dir")
# The configs that every release has saved have these.
_SAVED_SECTIONS = {"data", "actor_rollout_ref", "algorithm", "critic", "reward", "trainer", "ray_kwargs"}


def as_recipe(arguments: list[str]) -> list[str]:
    """Rewrites `--config-path RUN --config-name config` to `recipe=RUN/config.yaml`.

    As Hydra's primary config, the saved file would replace conf/config.yaml, and with it the schema and the groups.
    Other arguments are returned unchanged.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-path", "-cp", "--config-dir", "-cd", nargs="?")
    parser.add_argument("--config-name", "-cn", nargs="?")
    # argparse would take Hydra's -c for an abbreviation of -cp, -cd or -cn.
    named, rest = parser.parse_known_args(["--cfg" if word == "-c" else word for word in arguments])
    folder = Path(named.config_path or ".").expanduser()
    is_run_folder = named.config_path and (folder / "manifest.json").exists()
    if not (named.config_name or is_run_folder):
        return arguments
    file = folder / f"{(named.config_name or 'config').removesuffix('.yaml')}.yaml"
    is_self_contained = file.is_file() and "defaults:" not in decode(file.read_bytes(), "replace").splitlines()
    return [f"recipe={file}", *rest] if is_self_contained else arguments


def redirect_dumps(config: Config, recipe: DictConfig) -> None:
    """Moves the dump folders into the new run folder, if the recipe is the saved config of a run in another folder."""
    if not _SAVED_SECTIONS.issubset(recipe.keys()) or "default_local_dir" not in recipe.trainer:
        return
    old, new = Path(recipe.trainer.default_local_dir), Path(config.trainer.default_local_dir)
    for name in _DUMPS if old.resolve() != new.resolve() else ():
        if (saved := recipe.trainer.get(name)) and saved == getattr(config.trainer, name):
            relative = Path(saved).relative_to(old) if Path(saved).is_relative_to(old) else name.removesuffix("_dir")
            setattr(config.trainer, name, str(new / relative))
