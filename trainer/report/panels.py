"""Builds a page's charts and timing bars, for one run or for several variants."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from trainer.outputs.phases import BETWEEN_STEPS, IN_STEP
from trainer.report.charts import MAX_POINTS, Chart, Point, Series, draw
from trainer.report.folder import CoreMetric, Curve, SavedRun
from trainer.report.text import counted
from trainer.report.variants import RunVariant

MAX_SET_CHARTS = MAX_COMPONENT_CHARTS = MAX_TOOL_CHARTS = 12
REWARD, STEP_TIME = "critic/score/mean", "timing_s/step"
LOSSES = {"train/loss": "Training loss", "val/loss": "Validation loss"}
_TRAINING = {
    **LOSSES,
    "rewards/tied_group_ratio": "Tied groups",
    "response_length/mean": "Response length",
    "actor/entropy": "Entropy",
    "actor/kl_loss": "KL to the reference",
    "actor/reward_kl_penalty": "KL to the reference, in the reward",
    "distillation/loss": "Distillation loss",
    "distillation/reverse_kl": "KL to the teacher",
    "actor/ppo_kl": "KL to the old policy",
    "training/rollout_probs_diff_mean": "Engine gap",
    "actor/grad_norm": "Gradient norm",
    STEP_TIME: "Seconds a step",
}
_EPISODES = {
    "num_turns/mean": "Turns, with prompt and observations",
    "val-aux/num_turns/mean": "Turns in validation",
    "observation_length/mean": "Observation tokens an episode",
    "tools/call_frequency": "Tool calls an episode",
    "tools/failure_frequency": "Share of calls that failed",
    "timing_s/agent_loop/tool_calls/mean": "Environment's seconds an episode",
}
_OFF_POLICY = {
    "training/off_policy/trained_groups": "Groups trained on",
    "training/off_policy/carried_groups": "Groups carried to the next step",
    "training/off_policy/dropped_groups": "Groups dropped as stale",
    "training/off_policy/trajectory_spans/mean": "Weight versions in a response",
    "training/off_policy/trajectory_staleness/mean": "Staleness of a response's end",
    "training/off_policy/trajectory_staleness_worst/mean": "Staleness of a response's start",
}


@dataclass(frozen=True)
class PhaseBar:
    """The time that one variant spent in one phase, such as generation."""

    variant: RunVariant
    seconds: float
    fraction: float  # The phase's fraction of the variant's time.
    length: float  # The bar's length as a fraction of the longest bar's.


def finite(curve: Curve) -> Curve:
    """Returns the curve without its non-finite values."""
    return {step: value for step, value in curve.items() if math.isfinite(value)}


def first_and_last(values: list[float]) -> tuple[float, float, int]:
    """Returns the means of the first and the last tenth of the values, and how many values that is.

    One step's batch is too noisy for a headline.
    """
    window = math.ceil(len(values) / 10)
    return fmean(values[:window]), fmean(values[-window:]), window


def score_name(core_metric: CoreMetric) -> str:
    return "Accuracy" if core_metric.variable == "acc" else "Validation reward"


def reward_components(run: SavedRun) -> dict[str, str]:
    """Returns the training metric of each reward and extra number, by name. It is empty if all repeat the total."""
    metrics = run.metrics_matching(r"rewards/(.+)/mean")
    total = finite(run.curves.get(REWARD, {}))
    repeats = (
        math.isclose(value, total.get(step, math.nan))
        for metric in metrics.values()
        for step, value in finite(run.curves[metric]).items()
    )
    return {} if all(repeats) else metrics


def episode_failures(run: SavedRun) -> dict[str, str]:
    """Returns the metric of each way in which an environment failed in this run, by its kind."""
    metrics = run.metrics_matching("tools/failures/(.+)")
    return {kind: metric for kind, metric in metrics.items() if any(finite(run.curves[metric]).values())}


def charts(variants: list[RunVariant]) -> list[Chart]:
    """Returns a chart for each validation set, then for the reward, its components and the other training metrics."""
    runs = [run for variant in variants for run in variant.runs]
    core_metrics = {
        (core_metric.set, core_metric.variable): core_metric for run in runs for core_metric in run.core_metrics
    }
    drawn = [_validation_chart(core_metric, variants) for core_metric in list(core_metrics.values())[:MAX_SET_CHARTS]]
    recorded = {metric for run in runs for metric in run.curves}
    if recorded & {"actor/kl_loss", "actor/reward_kl_penalty"}:
        recorded.discard("actor/ppo_kl")  # It is charted only when no run has a KL to the reference.
    components = {metric: f"Reward: {name}" for run in runs for name, metric in reward_components(run).items()}
    titles = {REWARD: "Reward", **dict(list(components.items())[:MAX_COMPONENT_CHARTS]), **_TRAINING}
    for metric, title in (titles | _episode_titles(runs) | _OFF_POLICY).items():
        if metric in recorded:
            series = [Series(variant.letter, variant.colour, _over_seeds(variant, [metric])) for variant in variants]
            drawn.append(draw(title, _caption(metric, runs), series))
    return list(filter(None, drawn))


def phase_seconds(run: SavedRun) -> dict[str, float]:
    """Returns the total seconds that a run spent in each phase, by the phase's title."""

    def total(phase: str) -> float:
        return sum(finite(run.curves.get(f"timing_s/{phase}", {})).values())

    seconds = {name: total(phase) for phase, name in IN_STEP.items()}
    seconds["Rest of the step"] = max(total("step") - sum(seconds.values()), 0)
    return seconds | {name: total(phase) for phase, name in BETWEEN_STEPS.items()}


def phase_bars(variants: list[RunVariant], per_step: bool) -> dict[str, list[PhaseBar]]:
    """Returns one bar per variant for each phase that took any time, as totals or as means per step."""
    by_variant = []
    for variant in variants:
        totals = [phase_seconds(run) for run in variant.runs]
        steps = max(sum(len(run.curves.get(STEP_TIME, ())) for run in variant.runs), 1) if per_step else 1
        by_variant.append({name: max(sum(total[name] for total in totals), 0) / steps for name in totals[0]})
    longest = max(max(seconds.values()) for seconds in by_variant)
    return {
        name: [
            PhaseBar(variant, seconds[name], seconds[name] / (sum(seconds.values()) or 1), seconds[name] / longest)
            for variant, seconds in zip(variants, by_variant, strict=True)
        ]
        for name in by_variant[0]
        if any(seconds[name] for seconds in by_variant)
    }


def _episode_titles(runs: list[SavedRun]) -> dict[str, str]:
    """Returns the title of each metric of episodes, with the failures that occurred and the tools' own metrics."""
    failures = {metric: f"Failed episodes: {kind}" for run in runs for kind, metric in episode_failures(run).items()}
    reported = {
        metric: f"Tool: {name}"
        for run in runs
        for name, metric in run.metrics_matching("tools/(?!failures/)(.+/.+)").items()
    }
    return _EPISODES | failures | dict(list(reported.items())[:MAX_TOOL_CHARTS])


def _validation_chart(core_metric: CoreMetric, variants: list[RunVariant]) -> Chart | None:
    series = []
    for variant in variants:
        run = variant.runs[0]
        # A metric's name holds the number of responses (`mean@N`), which may differ between runs.
        matching = [
            candidate
            for candidate in run.core_metrics
            if (candidate.set, candidate.variable) == (core_metric.set, core_metric.variable)
        ]
        if len(variant.runs) > 1:
            points = _over_seeds(variant, [candidate.metric for candidate in matching])
        else:
            points = sorted(point for candidate in matching for point in _with_interval(run, candidate))
        series.append(Series(variant.letter, variant.colour, points))
    is_one_run = len(variants) == len(variants[0].runs) == 1
    if is_one_run and (shuffled := _over_seeds(variants[0], [core_metric.aux("shuffled_images")])):
        series = [Series("own images", 0, series[0].points), Series("shuffled", 1, shuffled)]
    has_band = any(len(variant.runs) > 1 for variant in variants)
    caption = "range of seeds, or 95% interval" if has_band else "95% interval"
    return draw(f"{score_name(core_metric)}: {core_metric.set}", caption, series)


def _with_interval(run: SavedRun, core_metric: CoreMetric) -> list[Point]:
    """Returns a validation metric's points, each with its 95% confidence interval."""
    lows, highs = (finite(run.curves.get(core_metric.aux(end), {})) for end in ("ci_low", "ci_high"))
    scores = finite(run.curves[core_metric.metric]).items()
    return [
        Point(step, score, min(lows.get(step, score), score), max(highs.get(step, score), score))
        for step, score in scores
    ]


def _over_seeds(variant: RunVariant, metrics: list[str]) -> list[Point]:
    """Returns the metrics' mean, minimum and maximum over the variant's runs, at each step."""
    values = defaultdict(list)
    for curve in (run.curves.get(metric, {}) for run in variant.runs for metric in metrics):
        for step, value in finite(curve).items():
            values[step].append(value)
    return [Point(step, fmean(at_step), min(at_step), max(at_step)) for step, at_step in sorted(values.items())]


def _caption(metric: str, runs: list[SavedRun]) -> str:
    curves = [run.curves.get(metric, {}) for run in runs]
    parts = [metric]
    if max(map(len, curves)) > MAX_POINTS:
        parts.append("mean and range of nearby steps")
    if missing := sum(len(curve) - len(finite(curve)) for curve in curves):
        parts.append(f"not finite at {counted(missing, 'step')}")
    return "; ".join(parts)
