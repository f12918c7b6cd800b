"""Which curves and timings a page shows, for one run or for several sides."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from trainer.report.charts import MAX_POINTS, Chart, Point, Series, draw
from trainer.report.folder import Curve, Headline, SavedRun
from trainer.report.sides import Side
from trainer.report.text import counted

MAX_SET_CHARTS = 12
REWARD, STEP_TIME = "critic/score/mean", "timing_s/step"
_TRAINING = {
    REWARD: "Reward",
    "response_length/mean": "Response length",
    "actor/entropy": "Entropy",
    "actor/kl_loss": "KL to the reference",
    "actor/reward_kl_penalty": "KL to the reference, in the reward",
    "actor/ppo_kl": "KL to the old policy",
    "training/rollout_probs_diff_mean": "Engine gap",
    "actor/grad_norm": "Gradient norm",
    STEP_TIME: "Seconds a step",
}
_IN_STEP = {
    "update_weights": "Weight sync",
    "gen": "Generation",
    "gen_max": "Greedy baselines",
    "reward": "Waiting for rewards",
    "old_log_prob": "Old log-probs",
    "ref": "Reference",
    "values": "Values",
    "adv": "Advantages",
    "update_critic": "Critic update",
    "update_actor": "Actor update",
}
_BETWEEN_STEPS = {"testing": "Validation", "save_checkpoint": "Checkpoints"}


@dataclass(frozen=True)
class Bar:
    side: Side
    seconds: float
    share: float  # Of its side's time.
    length: float  # Against the longest bar.


def finite(curve: Curve) -> Curve:
    return {step: value for step, value in curve.items() if math.isfinite(value)}


def score_name(headline: Headline) -> str:
    return "Accuracy" if headline.variable == "acc" else "Validation reward"


def charts(sides: list[Side]) -> list[Chart]:
    runs = [run for side in sides for run in side.runs]
    headlines = {(own.set, own.variable): own for run in runs for own in run.headlines}
    drawn = [_validation_chart(headline, sides) for headline in list(headlines.values())[:MAX_SET_CHARTS]]
    recorded = {metric for run in runs for metric in run.curves}
    if recorded & {"actor/kl_loss", "actor/reward_kl_penalty"}:
        recorded.discard("actor/ppo_kl")  # It stands in where a run has no reference.
    for metric, title in _TRAINING.items():
        if metric in recorded:
            series = [Series(side.letter, side.colour, _over_seeds(side, [metric])) for side in sides]
            drawn.append(draw(title, _caption(metric, runs), series))
    return list(filter(None, drawn))


def phase_seconds(run: SavedRun) -> dict[str, float]:
    def total(phase: str) -> float:
        return sum(finite(run.curves.get(f"timing_s/{phase}", {})).values())

    seconds = {name: total(phase) for phase, name in _IN_STEP.items()}
    seconds["Rest of the step"] = max(total("step") - sum(seconds.values()), 0)
    return seconds | {name: total(phase) for phase, name in _BETWEEN_STEPS.items()}


def phase_bars(sides: list[Side], per_step: bool) -> dict[str, list[Bar]]:
    of_sides = []
    for side in sides:
        totals = [phase_seconds(run) for run in side.runs]
        steps = max(sum(len(run.curves.get(STEP_TIME, ())) for run in side.runs), 1) if per_step else 1
        of_sides.append({name: max(sum(own[name] for own in totals), 0) / steps for name in totals[0]})
    longest = max(max(own.values()) for own in of_sides)
    return {
        name: [
            Bar(side, own[name], own[name] / (sum(own.values()) or 1), own[name] / longest)
            for side, own in zip(sides, of_sides, strict=True)
        ]
        for name in of_sides[0]
        if any(own[name] for own in of_sides)
    }


def _validation_chart(headline: Headline, sides: list[Side]) -> Chart | None:
    series = []
    for side in sides:
        run = side.runs[0]
        # A run's metric is named for its number of responses.
        alike = [own for own in run.headlines if (own.set, own.variable) == (headline.set, headline.variable)]
        if len(side.runs) > 1:
            points = _over_seeds(side, [own.metric for own in alike])
        else:
            points = sorted(point for own in alike for point in _with_interval(run, own))
        series.append(Series(side.letter, side.colour, points))
    is_one_run = len(sides) == len(sides[0].runs) == 1
    if is_one_run and (shuffled := _over_seeds(sides[0], [headline.aux("shuffled_images")])):
        series = [Series("own images", 0, series[0].points), Series("shuffled", 1, shuffled)]
    has_band = any(len(side.runs) > 1 for side in sides)
    caption = "range of seeds, or 95% interval" if has_band else "95% interval"
    return draw(f"{score_name(headline)}: {headline.set}", caption, series)


def _with_interval(run: SavedRun, headline: Headline) -> list[Point]:
    lows, highs = (finite(run.curves.get(headline.aux(end), {})) for end in ("ci_low", "ci_high"))
    scores = finite(run.curves[headline.metric]).items()
    return [
        Point(step, score, min(lows.get(step, score), score), max(highs.get(step, score), score))
        for step, score in scores
    ]


def _over_seeds(side: Side, metrics: list[str]) -> list[Point]:
    values = defaultdict(list)
    for curve in (run.curves.get(metric, {}) for run in side.runs for metric in metrics):
        for step, value in finite(curve).items():
            values[step].append(value)
    return [Point(step, fmean(own), min(own), max(own)) for step, own in sorted(values.items())]


def _caption(metric: str, runs: list[SavedRun]) -> str:
    curves = [run.curves.get(metric, {}) for run in runs]
    parts = [metric]
    if max(map(len, curves)) > MAX_POINTS:
        parts.append("mean and range of nearby steps")
    if missing := sum(len(curve) - len(finite(curve)) for curve in curves):
        parts.append(f"not finite at {counted(missing, 'step')}")
    return "; ".join(parts)
