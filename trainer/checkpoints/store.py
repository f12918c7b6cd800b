"""Lists, opens and commits the `global_step_N/` checkpoints of a run.

A checkpoint is written to a staging folder and then renamed, so a folder with that name is complete no matter when a
process is killed.
"""

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from conf.errors import ConfigError
from conf.text_files import read_json
from trainer.checkpoints.integrity import CHECKSUMS, ComputeChecksums, check_files, read_checksums, write_checksums
from workers.checksums import checksums
from workers.liveness import progress
from workers.models.loading.settings_files import read_settings
from workers.training import dcp

FORMAT_VERSION = 2
DESCRIPTION, LATEST = "checkpoint.json", "latest_checkpointed_iteration.txt"
UNUSED_WEIGHTS = "unused.safetensors"  # The pretrained tensors that the model does not load, if an export keeps any.
HF_CONFIG_FOLDER = "huggingface"  # The folder, in a checkpoint, of the config and the processor.
_STAGING_PREFIX = ".unfinished-"
_DAMAGE = (ConfigError, OSError, ValueError, KeyError, TypeError)


class _NewerFormat(ConfigError):
    """A checkpoint that a later release wrote, which is not damage."""


@dataclass(frozen=True)
class Checkpoint:
    """A training checkpoint: its folder, and the content of its `checkpoint.json`."""

    folder: Path
    description: dict[str, Any]
    tensor_checksums: dict[Path, str] = field(default_factory=dict)  # Empty if this process has just written it.

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        """Opens the checkpoint at `path`, and raises ConfigError if it is damaged or its format is too new.

        `path` may also be a role's folder within a checkpoint, or a run folder, which means its newest checkpoint.
        Of the tensors' files only the sizes are checked; `check_tensors` reads them.
        """
        folder = path.parent if (path.parent / DESCRIPTION).exists() else path
        if not (folder / DESCRIPTION).exists() and (steps := list_checkpoints(folder)):
            folder = steps[max(steps)]
        with _refusing_damage(folder, checksums):
            return cls._read(folder)

    def check_tensors(self, compute: ComputeChecksums = checksums) -> None:
        """Raises ConfigError unless the tensors' files match their checksums. Format 1 has none."""
        with _refusing_damage(self.folder, compute):
            check_files(self.tensor_checksums, compute)

    @classmethod
    def _read(cls, folder: Path) -> "Checkpoint":
        description = read_json(folder / DESCRIPTION)
        if (version := description["format_version"]) > FORMAT_VERSION:
            raise _NewerFormat(
                f"{folder} has format version {version}, and this LookOnce reads up to {FORMAT_VERSION}. Upgrade it."
            )
        listed = read_checksums(folder) if version > 1 or (folder / CHECKSUMS).exists() else {}
        of_tensors = {file: value for file, value in listed.items() if file.suffix == dcp.TENSORS_SUFFIX}
        check_files({file: value for file, value in listed.items() if file not in of_tensors})
        if not listed:
            read_settings(folder / HF_CONFIG_FOLDER)
        for role in description["models"]:
            dcp.weight_shapes(folder / role)
        return cls(folder, description, of_tensors)

    @property
    def step(self) -> int:
        return self.description["step"]


@contextlib.contextmanager
def _refusing_damage(folder: Path, compute: ComputeChecksums) -> Iterator[None]:
    """Turns an error in reading a checkpoint into a ConfigError that also names the run's newest whole checkpoint."""
    try:
        yield
    except _NewerFormat:
        raise
    except _DAMAGE as error:
        fix = "Name another global_step_N folder, or move this one out of its run folder."
        if whole := _newest_whole(folder, compute):
            fix = (
                f"The newest whole checkpoint is {whole}. Export that one, or resume from it with "
                f"trainer.resume_mode=resume_path trainer.resume_from_path={whole}"
            )
        elif folder in list_checkpoints(folder.parent).values():
            fix = "Its run has no whole checkpoint. Restore the file, or start anew with trainer.resume_mode=disable."
        raise ConfigError(f"{folder} is not a whole LookOnce checkpoint: {str(error).rstrip('.')}. {fix}") from None


def _newest_whole(damaged: Path, compute: ComputeChecksums) -> Path | None:
    for folder in reversed(list_checkpoints(damaged.parent).values()):
        if folder != damaged:
            with contextlib.suppress(*_DAMAGE):
                check_files(Checkpoint._read(folder).tensor_checksums, compute)
                return folder
    return None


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


def write_description(staging: Path, description: dict[str, Any], known_checksums: dict[Path, str]) -> Checkpoint:
    """Writes `checkpoint.json` and the checksums into a staging folder, and returns the uncommitted checkpoint."""
    description = {"format_version": FORMAT_VERSION, **description}
    (staging / DESCRIPTION).write_text(json.dumps(description, indent=1) + "\n", encoding="utf-8")
    write_checksums(staging, known_checksums)
    return Checkpoint(staging, description)


def commit(staged: Checkpoint, keep: int | None) -> Checkpoint:
    """Renames a staged checkpoint to `global_step_N`, and marks it as the latest.

    Only after that are all but the newest `keep` checkpoints removed.
    """
    run_folder = staged.folder.parent
    folder = run_folder / f"global_step_{staged.step}"
    rename_durably(staged.folder, folder)
    mark_latest(run_folder)
    for old in list(list_checkpoints(run_folder).values())[:-keep] if keep else []:
        shutil.rmtree(old.rename(staging_path(run_folder)), ignore_errors=True)  # A busy file must not end the run.
        progress.tick()
    return Checkpoint(folder, staged.description)


def mark_latest(run_folder: Path) -> None:
    """Makes the step marker name the run's newest checkpoint, if it has any."""
    marker, steps = run_folder / LATEST, list_checkpoints(run_folder)
    if steps and not (marker.exists() and marker.read_bytes() == b"%d" % max(steps)):
        partial = run_folder / f"{LATEST}.partial"
        partial.write_bytes(b"%d" % max(steps))
        partial.replace(marker)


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
