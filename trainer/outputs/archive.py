"""Moves what a run would overwrite to `earlier/<k>/`: an earlier run's files, or the steps past a checkpoint."""

import itertools
import json
import logging
import shutil
from pathlib import Path

from trainer.checkpoints.store import LATEST, list_checkpoints

log = logging.getLogger(__name__)

METRICS, TRACES, VALIDATION, SAMPLES = "metrics.jsonl", "profile", "val_results", "samples"


def holds_training(run_folder: Path) -> bool:
    metrics = run_folder / METRICS
    has_steps = metrics.exists() and b'"timing_s/step"' in metrics.read_bytes()
    return has_steps or bool(list_checkpoints(run_folder)) or any(run_folder.glob("final*"))


def present(run_folder: Path, names: tuple[str, ...]) -> dict[Path, Path]:
    return {run_folder / name: Path(name) for name in names if (run_folder / name).exists()}


def later_files(run_folder: Path, dump_folders: dict[str, Path], step: int | None) -> dict[Path, Path]:
    """Each file that is of a step after `step`, or of any if that is None, and its place in the archive."""
    last_kept = -1 if step is None else step
    moves = {path: Path(path.name) for number, path in list_checkpoints(run_folder).items() if number > last_kept}
    moves |= present(run_folder, (LATEST,) if moves else ())
    for name, folder in ({name: run_folder / name for name in (VALIDATION, SAMPLES)} | dump_folders).items():
        numbered = (file for file in folder.glob("*.jsonl") if file.stem.isdecimal())
        moves |= {file: Path(name, file.name) for file in numbered if int(file.stem) > last_kept}
    traced = (folder for folder in (run_folder / TRACES).glob("*") if folder.name.isdecimal())
    moves |= {folder: Path(TRACES, folder.name) for folder in traced if int(folder.name) > last_kept}
    metrics = run_folder / METRICS
    if metrics.exists() and (step is None or _bytes_up_to(metrics, step) < metrics.stat().st_size):
        moves[metrics] = Path(METRICS)
    return moves


def set_aside(run_folder: Path, moves: dict[Path, Path], step: int | None) -> None:
    """The metrics up to `step` also stay."""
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
    """A line that a kill cut short is past the checkpoint, which is published after its step's line."""
    size = 0
    for line in metrics.read_bytes().splitlines(keepends=True):
        try:
            if json.loads(line)["training/global_step"] > step:
                break
        except ValueError:
            break
        size += len(line)
    return size
