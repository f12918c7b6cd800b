"""Holds each side against the first, and words the verdicts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from trainer.report.folder import SavedRun
from trainer.report.pairing import Paired, last_common_step, last_step, pair_rows
from trainer.report.sides import Difference, differences, sides_of
from trainer.report.significance import LEVEL, Gap, holm, measure_gap
from trainer.report.text import counted, number, shortened, visible

_FEWEST_TO_TELL = 6  # Five rows that all favour one side have p = 0.0625.
_MAX_VALUE_LENGTH = 300


@dataclass(frozen=True)
class Party:
    name: str
    runs: list[SavedRun]


@dataclass(frozen=True)
class Verdict:
    names: tuple[str, str]
    steps: tuple[int, int]
    rows: Paired
    gap: Gap
    is_of_seeds: bool  # Nothing but the seed differs, so whatever gap there is, is noise.

    @property
    def is_real(self) -> bool:
        return self.gap.p < LEVEL and not self.is_of_seeds

    @property
    def subject(self) -> str:
        (first, second), (first_step, second_step) = self.names, self.steps
        if first_step == second_step:
            return f"{second} against {first} on {self.rows.set}, at step {first_step}"
        return f"{second} at step {second_step} against {first} at step {first_step} on {self.rows.set}"

    @property
    def finding(self) -> str:
        return "the gap is real" if self.is_real else "the gap is within noise"

    @property
    def scores(self) -> str:
        second, first = (number(own.mean()) for own in (self.rows.second, self.rows.first))
        name = "Accuracy" if self.rows.variable == "acc" else "Reward"
        return f"{name} {second} against {first}, a gap of {number(self.gap.size, '+')}."

    @property
    def evidence(self) -> str:
        gap, rows = self.gap, counted(self.rows.first.shape[1], "shared row")
        error = f"standard error {number(gap.standard_error)}, " if math.isfinite(gap.standard_error) else ""
        p = "p < 0.001" if gap.p < 0.001 else f"p = {gap.p:.3f}"
        return f"Of {rows}, {gap.higher:,} scored higher and {gap.lower:,} lower: {error}{p}."

    @property
    def remarks(self) -> list[str]:
        remarks, differing = [], self.gap.higher + self.gap.lower
        if self.is_of_seeds and self.gap.p < LEVEL:
            remarks.append(
                "These two models do differ, by more than the choice of rows explains. As only the seed differs, "
                "that is the noise of training: one run of this config says little, so compare bands of seeds."
            )
        if differing < _FEWEST_TO_TELL and (differing or self.rows.first.shape[1] < _FEWEST_TO_TELL):
            remarks.append(f"With fewer than {_FEWEST_TO_TELL} rows that differ, the test cannot show any gap.")
        for name, scores in zip(self.names, (self.rows.first, self.rows.second), strict=True):
            if len(scores) > 1:
                remarks.append(f"The seeds of {name} score {', '.join(map(number, scores.mean(axis=1)))}.")
        if self.rows.failed:
            remarks.append(f"A reward failed on {counted(self.rows.failed, 'row')}.")
        return remarks


class Comparison:
    def __init__(self, runs: list[SavedRun]) -> None:
        self.sides = sides_of(runs)
        self.differences = differences(self.sides)
        self.is_of_seeds = len(self.sides) == 1
        self.notes: list[str] = []
        if self.is_of_seeds:
            first, *others = (Party(str(run.folder), [run]) for run in runs)
        else:
            first, *others = (Party(side.letter, side.runs) for side in self.sides)
        verdicts = [verdict for other in others for verdict in self._verdicts(first, other)]
        adjusted = zip(verdicts, holm([verdict.gap.p for verdict in verdicts]), strict=True)
        self.verdicts = [replace(verdict, gap=replace(verdict.gap, p=p)) for verdict, p in adjusted]
        self.notes += self._scope()
        self.notes += [f"{run.folder}: {note}" for run in runs for note in run.notes]
        self.notes = list(dict.fromkeys(self.notes))

    def __str__(self) -> str:
        lines = [f"{side.letter}: {side.description}" for side in self.sides]
        for title, rows in (
            ("Settings", self.differences.settings),
            ("Data, model, chat template, versions and hardware", self.differences.facts),
        ):
            lines += ["", f"{title} that differ:" if rows else f"{title}: the same.", *map(self._line, rows)]
        if aside := self.differences.bookkeeping:
            lines += ["", f"Differing with no effect on scores: {', '.join(row.name for row in aside)}"]
        for verdict in self.verdicts:
            lines += ["", f"{verdict.subject}: {verdict.finding}."]
            lines += [f"  {line}" for line in (verdict.scores, verdict.evidence, *verdict.remarks)]
        return visible("\n".join([*lines, "", *self.notes]))

    def _line(self, row: Difference) -> str:
        texts = [shortened(", ".join(values), _MAX_VALUE_LENGTH) for values in row.values]
        cells = [f"{side.letter}: {text}" for side, text in zip(self.sides, texts, strict=True)]
        return f"  {row.name}" + ("   " if sum(map(len, cells)) < 60 else "\n    ").join(["", *cells])

    def _verdicts(self, first: Party, second: Party) -> Iterator[Verdict]:
        lead = f"No verdict on {second.name} against {first.name}"
        first_step, second_step = last_step(first.runs), last_step(second.runs)
        if first_step is None or second_step is None:
            lacking = first.name if first_step is None else second.name
            self.notes.append(f"{lead}: {lacking} has no validation results. Set data.val_files and trainer.test_freq.")
            return
        # Unequal lengths raise two questions: which ended better, and which was better after equal training.
        common = last_common_step(first.runs + second.runs)
        moments = [(first_step, second_step)]
        if first_step != second_step and self.is_of_seeds:
            if common is None:
                self.notes.append(f"{lead}: they validated at no common step. Give them one trainer.test_freq.")
                return
            moments = [(common, common)]
        elif first_step != second_step and common:
            moments.append((common, common))
        for steps in moments:
            rows = [
                [run.validation(step) for run in self._reaching(step, party)]
                for party, step in zip((first, second), steps, strict=True)
            ]
            sets = list(pair_rows(*rows))
            if not sets:
                self.notes.append(f"{lead}: they share no validation rows. Validate both on the same data.val_files.")
            for own in sets:
                yield Verdict(
                    (first.name, second.name), steps, own, measure_gap(own.first, own.second), self.is_of_seeds
                )

    def _reaching(self, step: int, party: Party) -> list[SavedRun]:
        runs = [run for run in party.runs if step in run.validated_steps]
        left_out = (run.folder for run in party.runs if run not in runs)
        self.notes += [f"{folder} is left out at step {step}, where it has no validation." for folder in left_out]
        return runs

    def _scope(self) -> Iterator[str]:
        """What the verdicts do and do not say."""
        bands = {(len(own.rows.first) > 1) + (len(own.rows.second) > 1) for own in self.verdicts}
        if self.verdicts and self.is_of_seeds:
            yield "Only the seed differs, so any gap is noise; p says whether the choice of rows alone explains it."
        elif 0 in bands:
            yield (
                "Between single runs, the paired test covers the choice of rows and the sampling of responses. It does "
                "not cover training with another seed: add runs with another trainer.seed to count that too."
            )
        if bands - {0}:
            lone = " A single run is taken to vary as much as the band does." if 1 in bands else ""
            yield f"With a band, the paired test covers both the choice of rows and the spread between seeds.{lone}"
        if any(max(len(own.rows.first), len(own.rows.second)) == 2 for own in self.verdicts):
            yield "Two seeds give only a rough idea of that spread. A third makes a false finding rarer."
        if len(self.verdicts) > 1:
            yield f"Each p is corrected for there being {len(self.verdicts)} tests (Holm)."
        if self.verdicts and any(row.name.startswith("reward.") for row in self.differences.settings):
            yield "Settings of the reward differ. If they change how a response is scored, the scores are not alike."
        has_trained = any(run.last_step for side in self.sides for run in side.runs)
        if has_trained and any(own.steps == (0, 0) for own in self.verdicts):
            yield "Step 0 is before training. Set trainer.test_freq to validate later steps."
