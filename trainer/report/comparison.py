"""Tests each variant's validation scores against the first variant's, and puts the results into words."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from trainer.outputs.shortening import shortened
from trainer.report.folder import SavedRun
from trainer.report.pairing import PairedScores, last_common_step, last_step, pair_rows
from trainer.report.significance import LEVEL, ScoreGap, holm, measure_gap
from trainer.report.text import counted, number, visible
from trainer.report.variants import Difference, differences, sort_into_variants

_MIN_DIFFERING_ROWS = 6  # Five rows that all favour one side have p = 0.0625.
_MAX_VALUE_LENGTH = 300


@dataclass(frozen=True)
class NamedRuns:
    """The runs on one side of a paired test, with the name that the text calls them by."""

    name: str
    runs: list[SavedRun]


@dataclass(frozen=True)
class PairedTest:
    """The result of testing two sets of runs against each other on one validation set, with its wording."""

    names: tuple[str, str]
    steps: tuple[int, int]
    rows: PairedScores
    gap: ScoreGap
    only_seed_differs: bool  # If only the seed differs, any gap is noise.

    @property
    def is_significant(self) -> bool:
        """Whether the gap is statistically significant, and the runs differ by more than the seed."""
        return self.gap.p < LEVEL and not self.only_seed_differs

    @property
    def subject(self) -> str:
        """A heading that says which runs, steps and validation set were compared."""
        (first, second), (first_step, second_step) = self.names, self.steps
        if first_step == second_step:
            return f"{second} against {first} on {self.rows.set}, at step {first_step}"
        return f"{second} at step {second_step} against {first} at step {first_step} on {self.rows.set}"

    @property
    def finding(self) -> str:
        return "the gap is real" if self.is_significant else "the gap is within noise"

    @property
    def scores(self) -> str:
        """A sentence with both mean scores and their gap."""
        second, first = (number(scores.mean()) for scores in (self.rows.second, self.rows.first))
        name = "Accuracy" if self.rows.variable == "acc" else "Reward"
        return f"{name} {second} against {first}, a gap of {number(self.gap.size, '+')}."

    @property
    def statistics(self) -> str:
        """A sentence with the row counts, the standard error and the p-value."""
        gap, rows = self.gap, counted(self.rows.first.shape[1], "shared row")
        error = f"standard error {number(gap.standard_error)}, " if math.isfinite(gap.standard_error) else ""
        p = "p < 0.001" if gap.p < 0.001 else f"p = {gap.p:.3f}"
        return f"Of {rows}, {gap.higher:,} scored higher and {gap.lower:,} lower: {error}{p}."

    @property
    def remarks(self) -> list[str]:
        """Sentences with each seed's score and with any caveats about this test."""
        remarks, differing = [], self.gap.higher + self.gap.lower
        if self.only_seed_differs and self.gap.p < LEVEL:
            remarks.append(
                "These two models do differ, by more than the choice of rows explains. As only the seed differs, "
                "that is the noise of training: one run of this config says little, so compare bands of seeds."
            )
        if differing < _MIN_DIFFERING_ROWS and (differing or self.rows.first.shape[1] < _MIN_DIFFERING_ROWS):
            remarks.append(f"With fewer than {_MIN_DIFFERING_ROWS} rows that differ, the test cannot show any gap.")
        for name, scores in zip(self.names, (self.rows.first, self.rows.second), strict=True):
            if len(scores) > 1:
                remarks.append(f"The seeds of {name} score {', '.join(map(number, scores.mean(axis=1)))}.")
        if self.rows.failed:
            remarks.append(f"A reward failed on {counted(self.rows.failed, 'row')}.")
        return remarks


class Comparison:
    """Compares several runs: what differs between them, and whether their validation scores differ.

    Each variant is tested against the first. If all runs differ only by seed, each run is tested against the first.
    `str()` gives the comparison as text for a terminal.
    """

    def __init__(self, runs: list[SavedRun]) -> None:
        self.variants = sort_into_variants(runs)
        self.differences = differences(self.variants)
        self.only_seed_differs = len(self.variants) == 1
        self.notes: list[str] = []
        if self.only_seed_differs:
            first, *others = (NamedRuns(str(run.folder), [run]) for run in runs)
        else:
            first, *others = (NamedRuns(variant.letter, variant.runs) for variant in self.variants)
        tests = [test for other in others for test in self._run_tests(first, other)]
        adjusted = zip(tests, holm([test.gap.p for test in tests]), strict=True)
        self.tests = [replace(test, gap=replace(test.gap, p=p)) for test, p in adjusted]
        self.notes += self._caveats()
        self.notes += [f"{run.folder}: {note}" for run in runs for note in run.notes]
        self.notes = list(dict.fromkeys(self.notes))

    def __str__(self) -> str:
        lines = [f"{variant.letter}: {variant.description}" for variant in self.variants]
        for title, listed in (
            ("Settings", self.differences.settings),
            ("Data, model, chat template, versions and hardware", self.differences.provenance),
        ):
            heading = f"{title} that differ:" if listed else f"{title}: the same."
            lines += ["", heading, *map(self._format_difference, listed)]
        if bookkeeping := self.differences.bookkeeping:
            names = ", ".join(difference.name for difference in bookkeeping)
            lines += ["", f"Differing with no effect on scores: {names}"]
        for test in self.tests:
            lines += ["", f"{test.subject}: {test.finding}."]
            lines += [f"  {line}" for line in (test.scores, test.statistics, *test.remarks)]
        return visible("\n".join([*lines, "", *self.notes]))

    def _format_difference(self, difference: Difference) -> str:
        texts = [shortened(", ".join(values), _MAX_VALUE_LENGTH) for values in difference.values]
        cells = [f"{variant.letter}: {text}" for variant, text in zip(self.variants, texts, strict=True)]
        return f"  {difference.name}" + ("   " if sum(map(len, cells)) < 60 else "\n    ").join(["", *cells])

    def _run_tests(self, first: NamedRuns, second: NamedRuns) -> Iterator[PairedTest]:
        """Yields a test for each validation set and pair of steps, and adds a note where none is possible."""
        prefix = f"No verdict on {second.name} against {first.name}"
        first_step, second_step = last_step(first.runs), last_step(second.runs)
        if first_step is None or second_step is None:
            lacking = first.name if first_step is None else second.name
            self.notes.append(
                f"{prefix}: {lacking} has no validation results. Set data.val_files and trainer.test_freq."
            )
            return
        # Unequal lengths raise two questions: which ended better, and which was better after equal training.
        common = last_common_step(first.runs + second.runs)
        step_pairs = [(first_step, second_step)]
        if first_step != second_step and self.only_seed_differs:
            if common is None:
                self.notes.append(f"{prefix}: they validated at no common step. Give them one trainer.test_freq.")
                return
            step_pairs = [(common, common)]
        elif first_step != second_step and common:
            step_pairs.append((common, common))
        for steps in step_pairs:
            rows = [
                [run.validation(step) for run in self._runs_validated_at(step, named_runs)]
                for named_runs, step in zip((first, second), steps, strict=True)
            ]
            sets = list(pair_rows(*rows))
            if not sets:
                self.notes.append(f"{prefix}: they share no validation rows. Validate both on the same data.val_files.")
            for paired in sets:
                gap = measure_gap(paired.first, paired.second)
                yield PairedTest((first.name, second.name), steps, paired, gap, self.only_seed_differs)

    def _runs_validated_at(self, step: int, named_runs: NamedRuns) -> list[SavedRun]:
        """Returns the runs that validated at `step`, and adds a note for each of the others."""
        runs = [run for run in named_runs.runs if step in run.validated_steps]
        left_out = (run.folder for run in named_runs.runs if run not in runs)
        self.notes += [f"{folder} is left out at step {step}, where it has no validation." for folder in left_out]
        return runs

    def _caveats(self) -> Iterator[str]:
        """Yields notes on what the tests do and do not show."""
        # Each count is how many of a test's two sides have several seeds.
        band_counts = {(len(test.rows.first) > 1) + (len(test.rows.second) > 1) for test in self.tests}
        if self.tests and self.only_seed_differs:
            yield "Only the seed differs, so any gap is noise; p says whether the choice of rows alone explains it."
        elif 0 in band_counts:
            yield (
                "Between single runs, the paired test covers the choice of rows and the sampling of responses. It does "
                "not cover training with another seed: add runs with another trainer.seed to count that too."
            )
        if band_counts - {0}:
            lone = " A single run is taken to vary as much as the band does." if 1 in band_counts else ""
            yield f"With a band, the paired test covers both the choice of rows and the spread between seeds.{lone}"
        if any(max(len(test.rows.first), len(test.rows.second)) == 2 for test in self.tests):
            yield "Two seeds give only a rough idea of that spread. A third makes a false finding rarer."
        if len(self.tests) > 1:
            yield f"Each p is corrected for there being {len(self.tests)} tests (Holm)."
        if self.tests and any(setting.name.startswith("reward.") for setting in self.differences.settings):
            yield "Settings of the reward differ. If they change how a response is scored, the scores are not alike."
        has_trained = any(run.last_step for variant in self.variants for run in variant.runs)
        if has_trained and any(test.steps == (0, 0) for test in self.tests):
            yield "Step 0 is before training. Set trainer.test_freq to validate later steps."
