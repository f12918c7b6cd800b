"""Finds the validation steps and rows on which two sets of runs can be compared."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from trainer.report.folder import SavedRun, ValidatedRow

# `file#N` can repeat a row. Its copies are collected under one identity, so that it counts once.
RowsByIdentity = dict[tuple[str, str, str], list[ValidatedRow]]


@dataclass(frozen=True)
class PairedScores:
    """The scores of two sets of runs on the same rows of one validation set."""

    set: str  # The validation set's name in the first run.
    variable: str  # "acc" or "reward".
    first: np.ndarray  # [seeds, rows]
    second: np.ndarray  # [seeds, rows]
    failed: int  # The number of rows on which any run's reward failed.


def last_step(runs: list[SavedRun]) -> int | None:
    """Returns the validation step at which to judge a set of seeds, or None if none of them validated.

    This is the last step after 0 at which at least two seeds validated. Failing that, it is the last at which any did.
    """
    counts = Counter(step for run in runs for step in run.validated_steps)
    return max(counts, key=lambda step: (step > 0, counts[step] > 1, step), default=None)


def last_common_step(runs: list[SavedRun]) -> int | None:
    """Returns the last step at which all the runs validated, or None if there is none."""
    return max(set.intersection(*(run.validated_steps for run in runs)), default=None)


def pair_rows(first: list[list[ValidatedRow]], second: list[list[ValidatedRow]]) -> Iterator[PairedScores]:
    """Yields the paired scores of each validation set, on the rows that every run has.

    `first` and `second` hold each seed's validated rows. Accuracy is compared where rows have it, and otherwise reward.
    """
    runs = [_by_identity(rows) for rows in (*first, *second)]
    sets = defaultdict(list)
    for identity, rows in runs[0].items():
        if all(identity in run for run in runs):
            for name in dict.fromkeys(row.set for row in rows):
                sets[name].append(identity)
    for name, identities in sets.items():
        for variable in ("acc", "reward"):
            scored = [key for key in identities if all(variable in row.scores for run in runs for row in run[key])]
            if scored:
                scores = np.array([[fmean(row.scores[variable] for row in run[key]) for key in scored] for run in runs])
                failed = sum(any(row.failed for run in runs for row in run[key]) for key in identities)
                yield PairedScores(name, variable, scores[: len(first)], scores[len(first) :], failed)
                break


def _by_identity(rows: list[ValidatedRow]) -> RowsByIdentity:
    copies = defaultdict(list)
    for row in rows:
        if row.identity:
            copies[row.identity].append(row)
    return dict(copies)
