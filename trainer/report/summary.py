"""Builds the key figures, the validation table and the sample responses of one run's report."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass
from statistics import fmean

from trainer.report.folder import CoreMetric, SampledGroup, SampledResponse, SavedRun
from trainer.report.panels import LOSSES, REWARD, STEP_TIME, finite, first_and_last, phase_seconds, score_name
from trainer.report.text import counted, duration, number

MAX_SET_FIGURES = 3
_NARROW_TEXT = 200  # This many characters still read well in a third of the page.
_MIN_ROWS_FOR_INTERVAL = 20  # The image gain's interval assumes normality, and is too narrow on fewer rows.
MAX_STEPS, MAX_GROUPS, MAX_RESPONSES, MAX_IMAGES = 6, 4, 16, 4


@dataclass(frozen=True)
class KeyFigure:
    """One of the cards at the top of the report."""

    title: str
    value: str
    detail: str


@dataclass(frozen=True)
class SetScore:
    """One validation set's line in the report's table: its first and last scores, and its shuffled-image check."""

    core_metric: CoreMetric
    rows: float
    first_step: int
    first: float
    step: int
    score: float
    interval: str
    shuffled: float  # The score with the images shuffled between rows.
    gain: float  # How much higher the score is with the right images.
    gain_interval: str
    uses_images: str  # The answer to "Is it looking?", or empty if the run did not shuffle images.


@dataclass(frozen=True)
class ShownGroup:
    """A sampled group, cut down to the images and responses that the report shows."""

    group: SampledGroup
    images: list[str]
    responses: list[tuple[SampledResponse, int, str]]  # Each with its copies, and "above", "below" or "level".
    not_shown: int  # The number of other responses.

    @property
    def is_wide(self) -> bool:
        """Whether the group's text is too long for a narrow card, as an episode's always is."""
        if any(response.turns for response, *_ in self.responses):
            return True
        texts = [self.group.prompt, *(response.text for response, *_ in self.responses)]
        return any(len(text) > _NARROW_TEXT for text in texts)


def scores_by_set(run: SavedRun) -> list[SetScore]:
    return [_set_score(run, core_metric) for core_metric in run.core_metrics if finite(run.curves[core_metric.metric])]


def figures(run: SavedRun, scores: list[SetScore]) -> list[KeyFigure]:
    """Returns the cards at the top of the report: validation scores, training reward and time."""
    shown = []
    for result in scores[:MAX_SET_FIGURES]:
        detail = f"from {number(result.first)}" if result.first_step < result.step else f"at step {result.step:,}"
        detail += f"; 95%: {result.interval}" if result.interval else ""
        shown.append(
            KeyFigure(f"{score_name(result.core_metric)}: {result.core_metric.set}", number(result.score), detail)
        )
        if result.uses_images and len(scores) == 1:
            shown.append(
                KeyFigure("Is it looking?", result.uses_images, f"{number(result.shuffled)} with the images shuffled")
            )
    if rewards := list(finite(run.curves.get(REWARD, {})).values()):
        first, last, window = first_and_last(rewards)
        detail = f"from {number(first)}" if len(rewards) > 1 else "of the only step"
        detail += f"; means of {window:,} steps" if window > 1 else ""
        shown.append(KeyFigure("Reward", number(last), detail))
    for metric, title in LOSSES.items():
        if losses := list(finite(run.curves.get(metric, {})).values()):
            first, last = first_and_last(losses)[:2] if metric == "train/loss" else (losses[0], losses[-1])
            shown.append(
                KeyFigure(title, number(last), f"from {number(first)}" if len(losses) > 1 else "measured once")
            )
    if seconds := sum(phase_seconds(run).values()):
        steps = finite(run.curves.get(STEP_TIME, {})).values()
        detail = f"{counted(len(steps), 'step')} of {duration(fmean(steps))}" if steps else "validating"
        shown.append(KeyFigure("Time", duration(seconds), detail))
    return shown


def samples(run: SavedRun) -> dict[int, list[ShownGroup]]:
    """Returns the groups to show for up to MAX_STEPS evenly spaced steps, with the last step first."""
    steps = sorted(run.steps_in("samples"), reverse=True)
    if len(steps) > MAX_STEPS:
        steps = [steps[index * (len(steps) - 1) // (MAX_STEPS - 1)] for index in range(MAX_STEPS)]
    groups = {step: list(map(_shown_group, itertools.islice(run.samples(step), MAX_GROUPS))) for step in steps}
    return {step: shown for step, shown in groups.items() if shown}


def _set_score(run: SavedRun, core_metric: CoreMetric) -> SetScore:
    curve = finite(run.curves[core_metric.metric])
    first, last = min(curve), max(curve)

    def at_last(metric: str) -> float:
        return run.curves.get(metric, {}).get(last, math.nan)

    def interval(prefix: str) -> str:
        low, high = (at_last(core_metric.aux(prefix + end)) for end in ("ci_low", "ci_high"))
        return f"{number(low)} to {number(high)}" if math.isfinite(low + high) else ""

    gain = at_last(core_metric.aux("image_gain"))
    uses_images = "Yes" if at_last(core_metric.aux("image_gain/ci_low")) > 0 else "No sign of it"
    if at_last(core_metric.aux("shuffled_images/rows")) < _MIN_ROWS_FOR_INTERVAL:
        uses_images = "Too few rows"
    return SetScore(
        core_metric,
        rows=at_last(f"val-aux/{core_metric.set}/rows"),
        first_step=first,
        first=curve[first],
        step=last,
        score=curve[last],
        interval=interval(""),
        shuffled=at_last(core_metric.aux("shuffled_images")),
        gain=gain,
        gain_interval=interval("image_gain/"),
        uses_images=uses_images if math.isfinite(gain) else "",
    )


def _shown_group(group: SampledGroup) -> ShownGroup:
    """Merges a group's identical responses and sorts them by score, best first.

    If there are too many, those with middling scores are not shown.
    """
    scores = [response.score for response in group.responses if math.isfinite(response.score)]
    mean = fmean(scores) if len(set(scores)) > 1 else math.nan
    distinct = Counter(group.responses).most_common()
    distinct.sort(key=lambda item: -item[0].score if math.isfinite(item[0].score) else math.inf)
    if len(distinct) > MAX_RESPONSES:
        del distinct[MAX_RESPONSES // 2 : -MAX_RESPONSES // 2]
    responses = [
        (response, copies, "above" if response.score > mean else "below" if response.score < mean else "level")
        for response, copies in distinct
    ]
    not_shown = len(group.responses) - sum(copies for _, copies in distinct)
    return ShownGroup(group, group.images[:MAX_IMAGES], responses, not_shown)
