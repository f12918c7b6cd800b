"""The validation metrics, under verl's names, with confidence intervals."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev
from typing import Any, Self

from trainer.experience import Rollout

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

    @classmethod
    def from_rollout(cls, rollout: Rollout) -> Self:
        row, rewards = rollout.row, [sample.reward for sample in rollout.samples]
        numbers = [{} if reward.left_out else {**reward.components, "reward": reward.score} for reward in rewards]
        names = dict.fromkeys([*itertools.chain(*numbers), "reward"])
        values = {name: [response.get(name) for response in numbers] for name in names}
        texts, failed = [sample.text for sample in rollout.samples], any(reward.failed for reward in rewards)
        return cls(row.set_name, row.number, row.where, row.answer, texts, values, failed)

    @property
    def left_out(self) -> int:
        return self.values.get("reward", []).count(None)

    def known(self, variable: str) -> list[float]:
        """Returns the variable's value for each response that has one."""
        return [value for value in self.values.get(variable, []) if value is not None]


def validation_metrics(results: list[RowResult]) -> dict[str, float]:
    """Returns each set's means. Its core metric is `acc` if the rewards give one, and otherwise `reward`."""
    sets = defaultdict(list)
    for result in results:
        sets[result.set].append(result)
    metrics = {}
    for name, rows in sets.items():
        k, variables = len(rows[0].outputs), dict.fromkeys(variable for row in rows for variable in row.values)
        core = "acc" if "acc" in variables else "reward"
        for variable in variables:
            if not (samples := [known for row in rows if (known := row.known(variable))]):
                continue
            per_row = {f"mean@{k}": list(map(fmean, samples))}
            if variable == "acc" and k > 1:
                per_row[f"pass@{k}"] = [float(max(values) >= 1) for values in samples]
            for statistic, values in per_row.items():
                path = f"{name}/{variable}/{statistic}"
                metrics[f"{'val-core' if variable == core else 'val-aux'}/{path}"] = fmean(values)
                if variable == core:
                    metrics[f"val-aux/{path}/ci_low"], metrics[f"val-aux/{path}/ci_high"] = confidence_interval(values)
        metrics[f"val-aux/{name}/rows"] = len(rows)
        metrics[f"val-aux/{name}/left_out"] = left_out = sum(row.left_out for row in rows)
        if left_out:
            filled = filter(None, (row.known(core) + [0.0] * row.left_out for row in rows))
            metrics[f"val-aux/{name}/{core}/mean@{k}/left_out_as_zero"] = fmean(map(fmean, filled))
    return metrics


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


def confidence_interval(values: list[float]) -> tuple[float, float]:
    """Returns the 95% interval of the mean. Give it one value a row: the responses to a row are not independent.

    If all values lie from 0 to 1, so does the interval.
    """
    low, high = _wilson_interval(values) if set(values) <= {0, 1} else _normal_interval(values)
    return (max(low, 0.0), min(high, 1.0)) if _are_fractions(values) else (low, high)


def _are_fractions(values: Iterable[float]) -> bool:
    return all(0 <= value <= 1 for value in values)


def _wilson_interval(values: list[float]) -> tuple[float, float]:
    """Returns Wilson's interval for values of 0 and 1, which keeps its coverage when nearly all are the same."""
    count, mean = len(values), fmean(values)
    shrink = 1 + _Z**2 / count
    centre = (mean + _Z**2 / (2 * count)) / shrink
    half = _Z * math.sqrt(mean * (1 - mean) / count + (_Z / (2 * count)) ** 2) / shrink
    return centre - half, centre + half


def _normal_interval(values: list[float]) -> tuple[float, float]:
    half = _Z * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.inf
    return fmean(values) - half, fmean(values) + half
