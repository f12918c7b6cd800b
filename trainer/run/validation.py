"""Scores the policy on the validation rows, under verl's metric names."""

import logging
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev
from typing import Any

from trainer.experience import Rollout
from trainer.job import Job
from trainer.outputs.dumps import dump_rollouts
from trainer.roles.data_loader import DataLoader
from trainer.roles.worker_groups import Roles
from trainer.step.sampling_params import validation_sampling

log = logging.getLogger(__name__)

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class RowResult:
    """One line of `val_results/<step>.jsonl`."""

    set: str
    row: int
    where: str
    answer: Any
    outputs: list[str]
    values: dict[str, list[float]]  # `reward`, each part of it and each detail: one number a response.
    failed: bool  # A reward failed on one of them.


def validate(job: Job, roles: Roles, loader: DataLoader, step: int) -> tuple[list[RowResult], list[Rollout]]:
    """Also the rollouts that trackers show: of the same rows each time, spread over the sets."""
    positions, wanted = range(len(job.val_rows)), job.config.trainer.log_val_generations
    shown_places = {number * len(positions) // wanted for number in range(wanted)}
    results: list[RowResult] = []
    shown: list[Rollout] = []
    for rollouts in _answer(job, roles, loader, step, positions):
        dump_rollouts(job.config.trainer.validation_data_dir, step, rollouts, job, first_group=len(results))
        shown += [rollout for place, rollout in enumerate(rollouts, len(results)) if place in shown_places]
        results += map(_result, rollouts)
    return results, shown


def validate_with_shuffled_images(
    job: Job, roles: Roles, loader: DataLoader, step: int, results: list[RowResult]
) -> list[RowResult]:
    """Of the answered rows that can be given another's pictures. Each gets the same other's at every step."""
    alike, answered = defaultdict(list), {result.where for result in results}
    for position in range(len(job.val_rows)):
        if job.val_rows.where(position) in answered and ((row := job.val_rows[position]).images or row.videos):
            alike[row.set_name, bool(row.images), bool(row.videos)].append(position)
    lenders: dict[int, int] = {}
    for positions in alike.values():
        if len(positions) > 1:
            random.Random(0).shuffle(positions)
            lenders |= zip(positions, positions[1:] + positions[:1], strict=True)
    if not lenders:
        log.warning("trainer.val_shuffled_images has nothing to shuffle: no validation set has two rows with pictures.")
    batches = _answer(job, roles, loader, step, sorted(lenders), lenders)
    return [_result(rollout) for rollouts in batches for rollout in rollouts]


def _answer(
    job: Job,
    roles: Roles,
    loader: DataLoader,
    step: int,
    positions: Sequence[int],
    lenders: dict[int, int] | None = None,
) -> Iterator[list[Rollout]]:
    """A batch at a time, while the next is decoded."""
    data, sampling = job.config.data, validation_sampling(job.config, step)
    size = data.val_batch_size or data.train_batch_size
    loadings = (loader.start(job.val_rows, positions[at : at + size], lenders) for at in range(0, len(positions), size))
    loading = next(loadings, None)
    while loading:
        rows, prompts = loading.result()
        if loading := next(loadings, None):
            loading.hand_over()
        yield roles.start_scoring(rows, roles.generate(prompts, sampling), step)()


def validation_metrics(results: list[RowResult]) -> dict[str, float]:
    sets = defaultdict(list)
    for result in results:
        sets[result.set].append(result)
    metrics = {}
    for name, rows in sets.items():
        k, variables = len(rows[0].outputs), dict.fromkeys(variable for row in rows for variable in row.values)
        headline = "acc" if "acc" in variables else "reward"
        for variable in variables:
            samples = [row.values[variable] for row in rows if variable in row.values]
            per_row = {f"mean@{k}": list(map(fmean, samples))}
            if variable == "acc" and k > 1:
                per_row[f"pass@{k}"] = [float(max(values) >= 1) for values in samples]
            for statistic, values in per_row.items():
                path = f"{name}/{variable}/{statistic}"
                metrics[f"{'val-core' if variable == headline else 'val-aux'}/{path}"] = fmean(values)
                if variable == headline:
                    metrics[f"val-aux/{path}/ci_low"], metrics[f"val-aux/{path}/ci_high"] = confidence_interval(values)
        metrics[f"val-aux/{name}/rows"] = len(rows)
    return metrics


def shuffled_image_metrics(results: list[RowResult], shuffled: list[RowResult]) -> dict[str, float]:
    """What each set's headline owes to the pictures, paired by row."""
    with_own = {(result.set, result.row): result for result in results}
    metrics = {}
    for name in dict.fromkeys(result.set for result in shuffled):
        variable = "acc" if any("acc" in result.values for result in results if result.set == name) else "reward"
        pairs = [
            (fmean(own.values[variable]), fmean(blind.values[variable]))
            for blind in shuffled
            if blind.set == name
            and (own := with_own.get((name, blind.row)))
            and variable in own.values.keys() & blind.values.keys()
        ]
        if pairs:
            path = f"val-aux/{name}/{variable}/mean@{len(shuffled[0].outputs)}"
            gains = [own - blind for own, blind in pairs]
            metrics[f"{path}/shuffled_images"] = fmean(blind for _, blind in pairs)
            metrics[f"{path}/shuffled_images/rows"] = len(pairs)
            metrics[f"{path}/image_gain"] = fmean(gains)
            metrics[f"{path}/image_gain/ci_low"], metrics[f"{path}/image_gain/ci_high"] = _normal_interval(gains)
    return metrics


def confidence_interval(values: list[float]) -> tuple[float, float]:
    """95%, for the mean over rows. Rows are the unit, since the responses to one are not independent."""
    count, mean = len(values), fmean(values)
    if set(values) <= {0, 1}:  # Wilson's interval, which stays honest near 0 and 1.
        shrink = 1 + _Z**2 / count
        centre = (mean + _Z**2 / (2 * count)) / shrink
        half = _Z * math.sqrt(mean * (1 - mean) / count + (_Z / (2 * count)) ** 2) / shrink
        return max(centre - half, 0.0), min(centre + half, 1.0)
    return _normal_interval(values)


def _normal_interval(values: list[float]) -> tuple[float, float]:
    half = _Z * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.inf
    return fmean(values) - half, fmean(values) + half


def _result(rollout: Rollout) -> RowResult:
    row, rewards = rollout.row, rollout.rewards
    numbers = [{**reward.details, **reward.parts} for reward in rewards]
    values = {name: [own[name] for own in numbers if name in own] for some in numbers for name in some}
    values["reward"] = [reward.score for reward in rewards]
    failed = any(reward.failed for reward in rewards)
    return RowResult(row.set_name, row.number, row.where, row.answer, rollout.texts, values, failed)
