"""Finds the validation steps and rows on which two groups of runs can be compared."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from trainer.report.folder import SavedRun, ValidatedRow

Problems = dict[tuple[str, str, str], list[ValidatedRow]]  # `file#N` can repeat a row, which still counts once.


@dataclass(frozen=True)
class Paired:
    set: str  # As the first side names it.
    variable: str
    first: np.ndarray  # [seeds, rows]
    second: np.ndarray
    failed: int  # Rows on which some run's reward failed.


def last_step(runs: list[SavedRun]) -> int | None:
    """Of a band, the last that two seeds reached, unless that is before training."""
    counts = Counter(step for run in runs for step in run.validated_steps)
    return max(counts, key=lambda step: (step > 0, counts[step] > 1, step), default=None)


def last_common_step(runs: list[SavedRun]) -> int | None:
    return max(set.intersection(*(run.validated_steps for run in runs)), default=None)


def pair_rows(first: list[list[ValidatedRow]], second: list[list[ValidatedRow]]) -> Iterator[Paired]:
    """From each seed's rows, per set: the problems that all have."""
    runs = [_by_problem(rows) for rows in (*first, *second)]
    sets = defaultdict(list)
    for problem, rows in runs[0].items():
        if all(problem in run for run in runs):
            for name in dict.fromkeys(row.set for row in rows):
                sets[name].append(problem)
    for name, problems in sets.items():
        for variable in ("acc", "reward"):
            scored = [own for own in problems if all(variable in row.scores for run in runs for row in run[own])]
            if scored:
                scores = np.array([[fmean(row.scores[variable] for row in run[own]) for own in scored] for run in runs])
                failed = sum(any(row.failed for run in runs for row in run[own]) for own in problems)
                yield Paired(name, variable, scores[: len(first)], scores[len(first) :], failed)
                break


def _by_problem(rows: list[ValidatedRow]) -> Problems:
    problems = defaultdict(list)
    for row in rows:
        if row.problem:
            problems[row.problem].append(row)
    return dict(problems)
