"""Lists, opens and commits the `global_step_N/` checkpoints of a run.

A checkpoint is written to a staging folder and then renamed, so a folder with that name is complete no matter when a
process is killed.
"""

import json
import os
import re
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conf.errors import ConfigError
from workers.liveness import progress
from workers.training import dcp

FORMAT_VERSION = 1
DESCRIPTION, LATEST = "checkpoint.json", "latest_checkpointed_iteration.txt"
_STAGING_PREFIX = ".unfinished-"


@dataclass(frozen=True)
class Checkpoint:
    """A training checkpoint: its folder, and the content of its `checkpoint.json`."""

    folder: Path
    description: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        """Opens the checkpoint at `path`, and raises ConfigError if it is incomplete or its format is too new.

        `path` may also be a role's folder within a checkpoint, or a run folder, which means its newest checkpoint.
        """
        folder = path.parent if (path.parent / DESCRIPTION).exists() else path
        if not (folder / DESCRIPTION).exists() and (steps := list_checkpoints(folder)):
            folder = steps[max(steps)]
        try:
            description = json.loads((folder / DESCRIPTION).read_bytes())
            if description["format_version"] > FORMAT_VERSION:
                raise ConfigError(
                    f"{folder} has format version {description['format_version']}, and this LookOnce reads up to "
                    f"{FORMAT_VERSION}. Upgrade it."
                )
            for role in description["models"]:
                dcp.weight_shapes(folder / role)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ConfigError(
                f"{folder} is not a whole LookOnce checkpoint: {error}. Name another global_step_N folder, or move "
                "this one out of its run folder."
            ) from None
        return cls(folder, description)

    @property
    def step(self) -> int:
        return self.description["step"]


def list_checkpoints(run_folder: Path) -> dict[int, Path]:
    """Returns the folder of each checkpoint by step, oldest first."""
    names = (re.fullmatch(r"global_step_(\d+)", path.name) for path in run_folder.glob("global_step_*"))
    return dict(sorted((int(name[1]), run_folder / name[0]) for name in names if name))


def staging_path(folder: Path) -> Path:
    """Returns a new path for a staging folder in `folder`.

    The name is unique, because a killed run's workers may still be writing to an old staging folder.
    """
    return folder / f"{_STAGING_PREFIX}{uuid.uuid4().hex}"


def remove_staging_dirs(run_folder: Path) -> None:
    for path in run_folder.glob(f"{_STAGING_PREFIX}*"):
        shutil.rmtree(path, ignore_errors=True)


def write_description(staging: Path, description: dict[str, Any]) -> Checkpoint:
    """Writes `checkpoint.json` into a staging folder, and returns the checkpoint, which is not yet committed."""
    description = {"format_version": FORMAT_VERSION, **description}
    (staging / DESCRIPTION).write_text(json.dumps(description, indent=1) + "\n", encoding="utf-8")
    return Checkpoint(staging, description)


def commit(staged: Checkpoint, keep: int | None) -> Checkpoint:
    """Renames a staged checkpoint to `global_step_N`, and marks it as the latest.

    Only after that are all but the newest `keep` checkpoints removed.
    """
    run_folder = staged.folder.parent
    folder = run_folder / f"global_step_{staged.step}"
    rename_durably(staged.folder, folder)
    marker = run_folder / f"{LATEST}.partial"
    marker.write_text(str(staged.step), encoding="utf-8")
    marker.replace(run_folder / LATEST)
    for old in list(list_checkpoints(run_folder).values())[:-keep] if keep else []:
        shutil.rmtree(old.rename(staging_path(run_folder)), ignore_errors=True)  # A busy file must not end the run.
        progress.tick()
    return Checkpoint(folder, staged.description)


def rename_durably(staging: Path, folder: Path) -> None:
    """Flushes `staging` to disk and renames it, so that `folder` is complete or absent even after a power cut."""
    for path in (*staging.rglob("*"), staging):
        _fsync(path)
    staging.rename(folder)
    _fsync(folder.parent)


def _fsync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
        progress.tick()
    finally:
        os.close(handle)
