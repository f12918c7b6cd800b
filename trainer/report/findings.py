"""Says in words what a run's headline figures would hide: a reward that rose without accuracy, and failed rewards."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from trainer.report.folder import CoreMetric, Curve, SavedRun
from trainer.report.panels import MAX_SET_CHARTS, REWARD, episode_failures, finite, first_and_last, reward_components
from trainer.report.text import counted, number

MIN_CHANGE = 0.02
_MIN_STEPS_FOR_NOISE = 10  # On a shorter curve, the jumps between steps are mostly its trend.


@dataclass(frozen=True)
class Change:
    """How a curve's last tenth differs from its first."""

    first: float
    last: float
    margin: float  # A smaller difference may be noise.

    @classmethod
    def of(cls, curve: Curve) -> "Change":
        values = list(finite(curve).values()) or [math.nan]
        first, last, window = first_and_last(values)
        jumps = [abs(after - before) for before, after in itertools.pairwise(values)]
        # Under normal noise the median jump is about one standard deviation, and a trend adds little to it.
        deviation = median(jumps) if len(values) >= _MIN_STEPS_FOR_NOISE else 0
        return cls(first, last, max(2 * deviation * math.sqrt(2 / window), MIN_CHANGE))

    @property
    def size(self) -> float:
        return self.last - self.first

    @property
    def rose(self) -> bool:
        return self.size > self.margin

    def __str__(self) -> str:
        return f"from {number(self.first)} to {number(self.last)}"


def findings(run: SavedRun) -> list[str]:
    """Returns the sentences that the report puts under its key figures."""
    has_filter = run.config.get("algorithm.filter_groups.enable")
    place = "In the groups that the filter kept" if has_filter else "In training"
    found = list(_rise_without_accuracy(run, place, {**reward_components(run), "reward": REWARD}))
    if left_out := sum(finite(run.curves.get("rewards/left_out", {})).values()):
        found.append(f"Training left out {counted(int(left_out), 'response')}, because {_what_failed(run)}.")
    for core in run.core_metrics[:MAX_SET_CHARTS]:
        statistic = core.metric.rpartition("/")[2]
        metrics = run.metrics_matching(f"val-(?:aux|core)/{re.escape(core.set)}/([^/]+)/{statistic}")
        found += _rise_without_accuracy(run, f"On {core.set}", metrics)
    return [*found, *_left_out_of_validation(run)]


def _what_failed(run: SavedRun) -> str:
    return "an environment or a reward failed" if episode_failures(run) else "a reward failed"


def _rise_without_accuracy(run: SavedRun, place: str, metrics: dict[str, str]) -> Iterator[str]:
    """Yields a sentence if `reward` rose and accuracy did not. `metrics` has each variable's metric, by its name."""
    changes = {name: Change.of(run.curves.get(metric, {})) for name, metric in metrics.items()}
    total, accuracy = changes.pop("reward", None), changes.get("acc") or changes.get("accuracy")
    # The last condition keeps a noisy accuracy that explains the rise from counting as flat.
    if total and accuracy and total.rose and not accuracy.rose and accuracy.size < total.size / 2:
        verb = "fell" if accuracy.size < -accuracy.margin else "did not move"
        risen = "; ".join(f"{name} {change}" for name, change in changes.items() if change.rose)
        cause = f" What rose: {risen}." if risen else ""
        yield f"{place}, the reward rose {total}, but accuracy {verb}: it went {accuracy}.{cause}"


def _left_out_of_validation(run: SavedRun) -> Iterator[str]:
    """Yields a sentence for each validation set that lost responses, about the last step at which it did."""
    cores: dict[str, CoreMetric] = {core.set: core for core in run.core_metrics}
    for name, metric in run.metrics_matching("val-aux/(.+)/left_out").items():
        if counts := {step: count for step, count in finite(run.curves[metric]).items() if count}:
            step, core = max(counts), cores.get(name)
            text = f"Validation of {name} at step {step} left out {counted(int(counts[step]), 'response')}"
            text += f", because {_what_failed(run)}."
            if core and (filled := run.curves.get(core.aux("left_out_as_zero"), {}).get(step)) is not None:
                score = run.curves[core.metric].get(step, math.nan)
                text += f" Counted as 0, they would make its score {number(filled)} instead of {number(score)}."
            yield text + (f" {counted(len(counts) - 1, 'earlier validation')} left some out too." * (len(counts) > 1))
