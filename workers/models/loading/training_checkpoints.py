"""Recognises a run's folder or a training checkpoint that was given as a model, and names the way to use it."""

import shlex
from pathlib import Path

from conf.commands import command
from conf.errors import ConfigError


def is_settings_of_checkpoint(folder: Path) -> bool:
    """Returns whether this is a checkpoint's folder of config and processor, which serves until weights are needed."""
    return (folder / "config.json").exists() and (folder.parent / "checkpoint.json").exists()


def refuse_training_checkpoint(folder: Path, key: str, part: str = "") -> None:
    """Raises ConfigError if `folder` must be exported first. `part` is the folder in an export that `key` wants."""
    if any(folder.glob("*.safetensors")):
        return
    if any(folder.glob("model_world_size_*.pt")) or any(folder.glob("actor/model_world_size_*.pt")):
        raise ConfigError(
            f"{folder} is a checkpoint of verl, not a Hugging Face folder. Convert it with "
            f"`python -m verl.model_merger merge`, and set {key} to the result."
        )
    if (folder / "manifest.json").exists() and (folder / "final").is_dir():
        raise ConfigError(f"{folder} is a run folder. Set {key}={folder / 'final' / part}")
    owners = [owner for owner in (folder, folder.parent) if (owner / "checkpoint.json").exists()]
    if owners or any(folder.glob("global_step_*/checkpoint.json")):
        checkpoint = owners[0] if owners else folder
        raise ConfigError(
            f"{folder} holds a training checkpoint, not a Hugging Face folder. Run "
            f"`{command('export')} {shlex.quote(str(checkpoint))} OUT`, and set {key}={Path('OUT', part)}. To go "
            f"on with that run instead, set trainer.resume_mode=resume_path trainer.resume_from_path={checkpoint}"
        )
