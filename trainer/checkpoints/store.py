"""The `global_step_N/` folders of a run. One that has that name is whole, whenever a process is killed."""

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
_UNFINISHED = ".unfinished-"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    description: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        """`path` may also be a role's folder within it, or a run folder, which means its newest checkpoint."""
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
    """Oldest first."""
    names = (re.fullmatch(r"global_step_(\d+)", path.name) for path in run_folder.glob("global_step_*"))
    return dict(sorted((int(name[1]), run_folder / name[0]) for name in names if name))


def staging_path(folder: Path) -> Path:
    """A new name each time: a killed run's workers may still be writing to theirs."""
    return folder / f"{_UNFINISHED}{uuid.uuid4().hex}"


def remove_staging_dirs(run_folder: Path) -> None:
    for path in run_folder.glob(f"{_UNFINISHED}*"):
        shutil.rmtree(path, ignore_errors=True)


def describe(draft: Path, description: dict[str, Any]) -> Checkpoint:
    description = {"format_version": FORMAT_VERSION, **description}
    (draft / DESCRIPTION).write_text(json.dumps(description, indent=1) + "\n", encoding="utf-8")
    return Checkpoint(draft, description)


def commit(draft: Checkpoint, keep: int | None) -> Checkpoint:
    """Only then are the oldest beyond `keep` removed."""
    run_folder = draft.folder.parent
    folder = run_folder / f"global_step_{draft.step}"
    rename_durably(draft.folder, folder)
    marker = run_folder / f"{LATEST}.partial"
    marker.write_text(str(draft.step), encoding="utf-8")
    marker.replace(run_folder / LATEST)
    for old in list(list_checkpoints(run_folder).values())[:-keep] if keep else []:
        shutil.rmtree(old.rename(staging_path(run_folder)), ignore_errors=True)  # A busy file must not end the run.
        progress.tick()
    return Checkpoint(folder, draft.description)


def rename_durably(draft: Path, folder: Path) -> None:
    """Even after a power cut, `folder` is whole or absent."""
    for path in (*draft.rglob("*"), draft):
        _flush(path)
    draft.rename(folder)
    _flush(folder.parent)


def _flush(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
        progress.tick()
    finally:
        os.close(handle)
