"""One run's headline figures, validation table and samples."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass
from statistics import fmean

from trainer.report.folder import Headline, SampledGroup, SavedRun
from trainer.report.panels import REWARD, STEP_TIME, finite, phase_seconds, score_name
from trainer.report.text import counted, duration, number

MAX_SET_FIGURES = 3
_NARROW_TEXT = 200  # Characters that read well in a third of the page.
_FEWEST_FOR_INTERVAL = 20  # The gain's is the normal one, which is too narrow on fewer rows.
MAX_STEPS, MAX_GROUPS, MAX_RESPONSES, MAX_PICTURES = 6, 4, 16, 4


@dataclass(frozen=True)
class Figure:
    title: str
    value: str
    detail: str


@dataclass(frozen=True)
class SetScore:
    headline: Headline
    rows: float
    first_step: int
    first: float
    step: int
    score: float
    interval: str
    shuffled: float
    gain: float
    gain_interval: str
    looking: str  # Empty if it was not asked.


@dataclass(frozen=True)
class ShownGroup:
    group: SampledGroup
    pictures: list[str]
    responses: list[tuple[str, float, int, str]]  # Text, score, copies, and its standing in the group.
    left_out: int

    @property
    def is_wide(self) -> bool:
        return any(len(text) > _NARROW_TEXT for text in (self.group.prompt, *(own[0] for own in self.responses)))


def set_scores(run: SavedRun) -> list[SetScore]:
    return [_set_score(run, headline) for headline in run.headlines if finite(run.curves[headline.metric])]


def figures(run: SavedRun, scores: list[SetScore]) -> list[Figure]:
    shown = []
    for own in scores[:MAX_SET_FIGURES]:
        detail = f"from {number(own.first)}" if own.first_step < own.step else f"at step {own.step:,}"
        detail += f"; 95%: {own.interval}" if own.interval else ""
        shown.append(Figure(f"{score_name(own.headline)}: {own.headline.set}", number(own.score), detail))
        if own.looking and len(scores) == 1:
            shown.append(Figure("Is it looking?", own.looking, f"{number(own.shuffled)} with the images shuffled"))
    if rewards := list(finite(run.curves.get(REWARD, {})).values()):
        window = math.ceil(len(rewards) / 10)  # One step's batch is too noisy for a headline.
        detail = f"from {number(fmean(rewards[:window]))}" if len(rewards) > 1 else "of the only step"
        detail += f"; means of {window:,} steps" if window > 1 else ""
        shown.append(Figure("Reward", number(fmean(rewards[-window:])), detail))
    if seconds := sum(phase_seconds(run).values()):
        steps = finite(run.curves.get(STEP_TIME, {})).values()
        detail = f"{counted(len(steps), 'step')} of {duration(fmean(steps))}" if steps else "validating"
        shown.append(Figure("Time", duration(seconds), detail))
    return shown


def samples(run: SavedRun) -> dict[int, list[ShownGroup]]:
    """The last step first."""
    steps = sorted(run.steps_in("samples"), reverse=True)
    if len(steps) > MAX_STEPS:
        steps = [steps[place * (len(steps) - 1) // (MAX_STEPS - 1)] for place in range(MAX_STEPS)]
    groups = {step: list(map(_shown, itertools.islice(run.samples(step), MAX_GROUPS))) for step in steps}
    return {step: own for step, own in groups.items() if own}


def _set_score(run: SavedRun, headline: Headline) -> SetScore:
    curve = finite(run.curves[headline.metric])
    first, last = min(curve), max(curve)

    def at_last(metric: str) -> float:
        return run.curves.get(metric, {}).get(last, math.nan)

    def interval(start: str) -> str:
        low, high = (at_last(headline.aux(start + end)) for end in ("ci_low", "ci_high"))
        return f"{number(low)} to {number(high)}" if math.isfinite(low + high) else ""

    gain = at_last(headline.aux("image_gain"))
    looking = "Yes" if at_last(headline.aux("image_gain/ci_low")) > 0 else "No sign of it"
    if at_last(headline.aux("shuffled_images/rows")) < _FEWEST_FOR_INTERVAL:
        looking = "Too few rows"
    return SetScore(
        headline,
        rows=at_last(f"val-aux/{headline.set}/rows"),
        first_step=first,
        first=curve[first],
        step=last,
        score=curve[last],
        interval=interval(""),
        shuffled=at_last(headline.aux("shuffled_images")),
        gain=gain,
        gain_interval=interval("image_gain/"),
        looking=looking if math.isfinite(gain) else "",
    )


def _shown(group: SampledGroup) -> ShownGroup:
    """Equal responses once, the best first. Of too many, those in the middle go."""
    scores = [score for _, score in group.responses if math.isfinite(score)]
    mean = fmean(scores) if len(set(scores)) > 1 else math.nan
    distinct = sorted(Counter(group.responses).items(), key=lambda item: (-item[0][1], -item[1]))
    if len(distinct) > MAX_RESPONSES:
        del distinct[MAX_RESPONSES // 2 : -MAX_RESPONSES // 2]
    responses = [
        (text, score, copies, "above" if score > mean else "below" if score < mean else "level")
        for (text, score), copies in distinct
    ]
    left_out = len(group.responses) - sum(copies for _, copies in distinct)
    return ShownGroup(group, group.pictures[:MAX_PICTURES], responses, left_out)
