"""Builds the summary table that is printed at the end of a sweep."""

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
    """The state of one run of a sweep."""

    folder: Path
    settings: str  # This run's values of the keys in which the runs differ.
    status: str = "not started"
    has_folder: bool = False  # Until this run opens its folder, any metrics there are an earlier run's.

    def set_folder(self, folder: Path) -> None:
        """Records that the run has opened its run folder."""
        self.folder, self.has_folder = folder, True


def initial_results(runs: list[Config]) -> list[RunResult]:
    """Returns a "not started" result for each run, labelled with the settings in which the runs differ."""
    values = [dict(flat(asdict(config))) for config in runs]
    all_keys = dict.fromkeys(key for run_values in values for key in run_values)
    keys = [key for key in all_keys if key not in OUTPUT_FOLDERS]
    differing = [key for key in differing_keys(values) if key in keys]
    outcomes = []
    for config in runs:
        shown = dict(flat(shown_config(config)))
        settings = " ".join(f"{_short_key(key, keys)}={_short_value(shown.get(key))}" for key in differing)
        outcomes.append(RunResult(Path(config.trainer.default_local_dir), settings))
    return outcomes


def sweep_table(outcomes: list[RunResult]) -> str:
    """Formats each run's status, last step, reward, validation score, folder and settings as a table."""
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


def _last_mean(records: list[dict[str, Any]], prefix: str, infix: str) -> str:
    """Formats the mean of the metrics whose names match, from the last record that has any.

    Several can match, since each validation set has its own metric.
    """
    for record in reversed(records):
        if values := [value for name, value in record.items() if name.startswith(prefix) and infix in name]:
            return "nan" if None in values else f"{fmean(values):.3f}"
    return "-"


def _short_key(key: str, keys: list[str]) -> str:
    """Returns the key's shortest suffix of at least two parts that matches no other key."""
    parts = key.split(".")
    endings = (".".join(parts[-length:]) for length in range(2, len(parts)))
    return next((end for end in endings if sum(f".{other}".endswith(f".{end}") for other in keys) == 1), key)


def _short_value(value: Any) -> str:
    """Formats a value for the table. A long value keeps its end, since that is where paths differ."""
    text = " ".join(value.split()) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_VALUE_LENGTH else "..." + text[3 - _MAX_VALUE_LENGTH :]
