"""Creates the tiny random models of the `model=tiny_*` choices when they are first used."""

from pathlib import Path

from conf.paths import create_once
from workers.models.families.tiny_qwen import NAMES, Shape, write_random_checkpoint

__all__ = ["NAMES", "Shape", "create_if_tiny", "write_random_checkpoint"]

# conf/model/tiny_*.yaml point into this folder. Change both when the models change.
FOLDER = "tiny-v1"


def create_if_tiny(folder: Path) -> None:
    """Writes a tiny model into `folder`, if that is the path of one and it does not exist yet."""
    if folder.parent.name == FOLDER and folder.name in NAMES:
        create_once(folder, lambda staging: write_random_checkpoint(staging, folder.name, Shape()))
