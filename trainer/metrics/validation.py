"""The validation metrics, under verl's names, with confidence intervals."""

import itertools
import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist, fmean, stdev
from typing import Any, Self

from trainer.experience import Rollout
from trainer.metrics.sampling import majority_vote, pass_at_k, sample_counts, vote_of

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class RowResult:
    """The responses to one validation row, and their scores. It is one line of `val_results/<step>.jsonl`."""

    set: str
    row: int
    where: str
    answer: Any
    outputs: list[str]
    # `reward`, each part of it and each detail, for each response. None where a response lacks it, or is left out.
    values: dict[str, list[float | None]]
    failed: bool  # Whether a reward failed on any of the responses.
    votes: list[str] = field(default_factory=list)  # Each response's final answer, if there are several responses.

    @classmethod
    def from_rollout(cls, rollout: Rollout) -> Self:
        row, rewards = rollout.row, [sample.reward for sample in rollout.samples]
        numbers = [{} if reward.left_out else {**reward.components, "reward": reward.score} for reward in rewards]
        names = dict.fromkeys([*itertools.chain(*numbers), "reward"])
        values = {name: [response.get(name) for response in numbers] for name in names}
        texts, failed = [sample.text for sample in rollout.samples], any(reward.failed for reward in rewards)
        replies = (own.response.turns[-1].text if own.response.turns else own.text for own in rollout.samples)
        votes = list(map(vote_of, replies)) if len(texts) > 1 else []
        return cls(row.set_name, row.number, row.where, row.answer, texts, values, failed, votes)

    @property
    def left_out(self) -> int:
        return self.values.get("reward", []).count(None)

    def known(self, variable: str) -> list[float]:
        """Returns the variable's value for each response that has one."""
        return [value for value in self.values.get(variable, []) if value is not None]


class _SetMetrics:
    """Collects one set's statistics. It keeps a few numbers for each row, and no text."""

    def __init__(self, n: int, judged: tuple[str, ...]) -> None:
        """`judged` are the variables that get pass@k and a majority vote, if they turn out to be the core one."""
        self.n, self.judged = n, judged
        self.rows = self.left_out = 0
        self.variables: set[str] = set()
        self.per_row: dict[tuple[str, str], array[float]] = defaultdict(lambda: array("d"))  # By variable, statistic.
        self.with_zeros: dict[str, array[float]] = defaultdict(lambda: array("d"))

    def add(self, row: RowResult) -> None:
        self.rows, self.left_out = self.rows + 1, self.left_out + row.left_out
        self.variables.update(row.values)
        for variable in ("acc", "reward"):
            if filled := row.known(variable) + [0.0] * row.left_out:
                self.with_zeros[variable].append(fmean(filled))
        for variable, values in row.values.items():
            if not (known := row.known(variable)):
                continue
            self.per_row[variable, f"mean@{self.n}"].append(fmean(known))
            if variable in self.judged and self.n > 1:
                for k in sample_counts(self.n):
                    self.per_row[variable, f"pass@{k}"].append(pass_at_k(known, k))
                votes = zip(row.votes or row.outputs, values, strict=True)
                counted = ((vote, value) for vote, value in votes if value is not None)
                self.per_row[variable, f"maj@{self.n}"].append(majority_vote(counted))

    def metrics(self, name: str) -> dict[str, float]:
        core, metrics = "acc" if "acc" in self.variables else "reward", {}
        for (variable, statistic), values in self.per_row.items():
            path = f"{name}/{variable}/{statistic}"
            if variable == core:
                metrics[f"val-core/{path}"] = fmean(values)
                metrics[f"val-aux/{path}/ci_low"], metrics[f"val-aux/{path}/ci_high"] = confidence_interval(values)
            elif statistic.startswith("mean@"):
                metrics[f"val-aux/{path}"] = fmean(values)
        metrics[f"val-aux/{name}/rows"], metrics[f"val-aux/{name}/left_out"] = self.rows, self.left_out
        if self.left_out:
            metrics[f"val-aux/{name}/{core}/mean@{self.n}/left_out_as_zero"] = fmean(self.with_zeros[core])
        return metrics


def validation_metrics(results: Iterable[RowResult], judged: tuple[str, ...] = ("acc",)) -> dict[str, float]:
    """Returns each set's means. Its core metric is `acc` if the rewards give one, and otherwise `reward`.

    With several responses a row, a core metric that is in `judged` also gets pass@k and the majority vote.
    """
    sets: dict[str, _SetMetrics] = {}
    for result in results:
        if result.set not in sets:
            sets[result.set] = _SetMetrics(len(result.outputs), judged)
        sets[result.set].add(result)
    return {metric: value for name, own in sets.items() for metric, value in own.metrics(name).items()}


def shuffled_image_metrics(results: list[RowResult], shuffled: list[RowResult]) -> dict[str, float]:
    """Returns how much each set's core metric falls when its rows get other rows' images, paired by row."""
    originals = {(result.set, result.row): result for result in results}
    metrics = {}
    for name in dict.fromkeys(result.set for result in shuffled):
        variable = "acc" if any("acc" in result.values for result in results if result.set == name) else "reward"
        pairs = [
            (fmean(original.known(variable)), fmean(swapped.known(variable)))
            for swapped in shuffled
            if swapped.set == name
            and (original := originals.get((name, swapped.row)))
            and original.known(variable)
            and swapped.known(variable)
        ]
        if pairs:
            path = f"val-aux/{name}/{variable}/mean@{len(shuffled[0].outputs)}"
            gains = [before - after for before, after in pairs]
            low, high = _normal_interval(gains)
            if _are_fractions(itertools.chain(*pairs)):
                low, high = max(low, -1.0), min(high, 1.0)
            metrics[f"{path}/shuffled_images"] = fmean(after for _, after in pairs)
            metrics[f"{path}/shuffled_images/rows"] = len(pairs)
            metrics[f"{path}/image_gain"] = fmean(gains)
            metrics[f"{path}/image_gain/ci_low"], metrics[f"{path}/image_gain/ci_high"] = low, high
    return metrics


def confidence_interval(values: Sequence[float]) -> tuple[float, float]:
    """Returns the 95% interval of the mean. Give it one value a row: the responses to a row are not independent.

    If all values lie from 0 to 1, so does the interval.
    """
    low, high = _wilson_interval(values) if set(values) <= {0, 1} else _normal_interval(values)
    return (max(low, 0.0), min(high, 1.0)) if _are_fractions(values) else (low, high)


def _are_fractions(values: Iterable[float]) -> bool:
    return all(0 <= value <= 1 for value in values)


def _wilson_interval(values: Sequence[float]) -> tuple[float, float]:
    """Returns Wilson's interval for values of 0 and 1, which keeps its coverage when nearly all are the same."""
    count, mean = len(values), fmean(values)
    shrink = 1 + _Z**2 / count
    centre = (mean + _Z**2 / (2 * count)) / shrink
    half = _Z * math.sqrt(mean * (1 - mean) / count + (_Z / (2 * count)) ** 2) / shrink
    return centre - half, centre + half


def _normal_interval(values: Sequence[float]) -> tuple[float, float]:
    half = _Z * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.inf
    return fmean(values) - half, fmean(values) + half
