"""The table that ends a sweep."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from conf.saved import OUTPUT_FOLDERS, differing_keys, flat, shown_config
from conf.schema import Config

_MAX_VALUE_LENGTH = 40


@dataclass
class RunResult:
    folder: Path
    settings: str  # Those in which the runs differ.
    status: str = "not started"
    has_folder: bool = False  # Until then, any metrics in the folder are an earlier run's.

    def note_folder(self, folder: Path) -> None:
        self.folder, self.has_folder = folder, True


def expect_outcomes(runs: list[Config]) -> list[RunResult]:
    """Returns a row of the table for each run, with the settings in which the runs differ."""
    values = [dict(flat(asdict(config))) for config in runs]
    keys = [key for key in {key: None for own in values for key in own} if key not in OUTPUT_FOLDERS]
    differing = [key for key in differing_keys(values) if key in keys]
    outcomes = []
    for config in runs:
        shown = dict(flat(shown_config(config)))
        settings = " ".join(f"{_short_key(key, keys)}={_short_value(shown.get(key))}" for key in differing)
        outcomes.append(RunResult(Path(config.trainer.default_local_dir), settings))
    return outcomes


def sweep_table(outcomes: list[RunResult]) -> str:
    rows = [("run", "status", "steps", "reward", "validation", "folder", "settings")]
    for number, outcome in enumerate(outcomes):
        records = list(_records(outcome.folder)) if outcome.has_folder else []
        steps = str(records[-1]["training/global_step"]) if records else "-"
        scores = (_last_mean(records, "critic/score/mean", ""), _last_mean(records, "val-core/", "/mean@"))
        folder = outcome.folder.relative_to(Path.cwd()) if outcome.folder.is_relative_to(Path.cwd()) else outcome.folder
        rows.append((str(number), outcome.status, steps, *scores, str(folder), outcome.settings))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _records(folder: Path) -> Iterator[dict[str, Any]]:
    with contextlib.suppress(OSError, ValueError):  # A failed run may have written none, or half a line.
        yield from map(json.loads, (folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines())


def _last_mean(records: list[dict[str, Any]], start: str, part: str) -> str:
    """Over the metrics so named, in the last record that has any: there is one for each validation set."""
    for record in reversed(records):
        if values := [value for name, value in record.items() if name.startswith(start) and part in name]:
            return "nan" if None in values else f"{fmean(values):.3f}"
    return "-"


def _short_key(key: str, keys: list[str]) -> str:
    """The shortest ending, of at least two parts, that names no other key."""
    parts = key.split(".")
    endings = (".".join(parts[-length:]) for length in range(2, len(parts)))
    return next((end for end in endings if sum(f".{other}".endswith(f".{end}") for other in keys) == 1), key)


def _short_value(value: Any) -> str:
    """Paths differ at their ends."""
    text = " ".join(value.split()) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_VALUE_LENGTH else "..." + text[3 - _MAX_VALUE_LENGTH :]
