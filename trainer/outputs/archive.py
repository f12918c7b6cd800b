"""Archives to `earlier/<k>/` what a run would overwrite: a previous run's files, or the steps after a checkpoint."""

import itertools
import json
import logging
import math
import shutil
from pathlib import Path

from conf.text_files import decode
from trainer.checkpoints.store import LATEST, list_checkpoints

log = logging.getLogger(__name__)

METRICS, TRACES, VALIDATION, SAMPLES = "metrics.jsonl", "profile", "val_results", "samples"


def has_training_output(run_folder: Path) -> bool:
    """Returns whether the folder has any result of training: a step's metrics, a checkpoint or a final model."""
    has_steps = any('"timing_s/step"' in line for line in _metrics_lines(run_folder))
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
    if metrics.exists() and (step is None or any(_step_of(line) > step for line in _metrics_lines(run_folder))):
        moves[metrics] = Path(METRICS)
    return moves


def move_to_archive(run_folder: Path, moves: dict[Path, Path], step: int | None) -> None:
    """Moves the files in `moves` to a new archive folder.

    If `step` is given, the metrics file is copied instead, for `keep_metrics_up_to` to shorten.
    """
    if not moves:
        return
    candidates = (run_folder / "earlier" / str(number) for number in itertools.count(1))
    archive = next(candidate for candidate in candidates if not candidate.exists())
    for source, target in moves.items():
        (archive / target).parent.mkdir(parents=True, exist_ok=True)
        if target.name == METRICS and step is not None:
            shutil.copyfile(source, archive / target)
        else:
            shutil.move(source, archive / target)
    log.warning("Moved %s to %s.", "an earlier run's files" if step is None else "what this run replaces", archive)


def keep_metrics_up_to(run_folder: Path, step: int | None) -> None:
    """Leaves only the lines up to `step` in the metrics file, in the form to which a run can append."""
    metrics = run_folder / METRICS
    if step is not None and metrics.exists():
        kept = "".join(f"{line}\n" for line in _metrics_lines(run_folder) if _step_of(line) <= step).encode()
        if kept != metrics.read_bytes():
            partial = run_folder / f"{METRICS}.partial"
            partial.write_bytes(kept)
            partial.replace(metrics)


def _metrics_lines(run_folder: Path) -> list[str]:
    metrics = run_folder / METRICS
    return list(filter(str.strip, decode(metrics.read_bytes(), "replace").split("\n"))) if metrics.exists() else []


def _step_of(line: str) -> float:
    """Returns the step of a line of metrics.

    A line that a kill cut short counts as later than all, since a checkpoint is committed only after its step's line.
    """
    try:
        return float(json.loads(line)["training/global_step"])
    except (ValueError, LookupError, TypeError):
        return math.inf
