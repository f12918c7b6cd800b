"""Archives to `earlier/<k>/` what a run would overwrite: a previous run's files, or the steps after a checkpoint."""

import itertools
import json
import logging
import shutil
from pathlib import Path

from trainer.checkpoints.store import LATEST, list_checkpoints

log = logging.getLogger(__name__)

METRICS, TRACES, VALIDATION, SAMPLES = "metrics.jsonl", "profile", "val_results", "samples"


def has_training_output(run_folder: Path) -> bool:
    """Returns whether the folder has any result of training: a step's metrics, a checkpoint or a final model."""
    metrics = run_folder / METRICS
    has_steps = metrics.exists() and b'"timing_s/step"' in metrics.read_bytes()
    return has_steps or bool(list_checkpoints(run_folder)) or any(run_folder.glob("final*"))


def existing_files(run_folder: Path, names: tuple[str, ...]) -> dict[Path, Path]:
    """Maps each of `names` that exists in the run folder to its path within the archive."""
    return {run_folder / name: Path(name) for name in names if (run_folder / name).exists()}


def files_after_step(run_folder: Path, dump_folders: dict[str, Path], step: int | None) -> dict[Path, Path]:
    """Maps each file of a step after `step` to its path within the archive. If `step` is None, all steps count."""
    last_kept = -1 if step is None else step
    moves = {path: Path(path.name) for number, path in list_checkpoints(run_folder).items() if number > last_kept}
    moves |= existing_files(run_folder, (LATEST,) if moves else ())
    for name, folder in ({name: run_folder / name for name in (VALIDATION, SAMPLES)} | dump_folders).items():
        numbered = (file for file in folder.glob("*.jsonl") if file.stem.isdecimal())
        moves |= {file: Path(name, file.name) for file in numbered if int(file.stem) > last_kept}
    traced = (folder for folder in (run_folder / TRACES).glob("*") if folder.name.isdecimal())
    moves |= {folder: Path(TRACES, folder.name) for folder in traced if int(folder.name) > last_kept}
    metrics = run_folder / METRICS
    if metrics.exists() and (step is None or _bytes_up_to(metrics, step) < metrics.stat().st_size):
        moves[metrics] = Path(METRICS)
    return moves


def move_to_archive(run_folder: Path, moves: dict[Path, Path], step: int | None) -> None:
    """Moves the files in `moves` to a new archive folder.

    If `step` is given, the metrics file is copied instead, and keeps its lines up to that step.
    """
    if not moves:
        return
    candidates = (run_folder / "earlier" / str(number) for number in itertools.count(1))
    archive = next(candidate for candidate in candidates if not candidate.exists())
    for source, target in moves.items():
        (archive / target).parent.mkdir(parents=True, exist_ok=True)
        if target.name == METRICS and step is not None:
            shutil.copyfile(source, archive / target)
            with source.open("r+b") as file:
                file.truncate(_bytes_up_to(source, step))
        else:
            shutil.move(source, archive / target)
    log.warning("Moved %s to %s.", "an earlier run's files" if step is None else "what this run replaces", archive)


def _bytes_up_to(metrics: Path, step: int) -> int:
    """Returns the size of the metrics file's lines up to and including `step`.

    A line that a kill cut short counts as later, since a checkpoint is committed only after its step's line is written.
    """
    size = 0
    for line in metrics.read_bytes().splitlines(keepends=True):
        try:
            if json.loads(line)["training/global_step"] > step:
                break
        except ValueError:
            break
        size += len(line)
    return size
