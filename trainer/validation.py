"""Scores the policy on the validation rows, under verl's metric names."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev
from typing import Any

from trainer.data.loader import Loader
from trainer.experience import Rollout
from trainer.job import Job
from trainer.roles import Roles
from trainer.sampling import validation_sampling
from trainer.tracking.dumps import dump_rollouts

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


def validate(job: Job, roles: Roles, loader: Loader, step: int) -> tuple[list[RowResult], list[Rollout]]:
    """Also the rollouts that trackers show: of the same rows each time, spread over the sets."""
    data, sampling = job.config.data, validation_sampling(job.config, step)
    positions, size = range(len(job.val_rows)), data.val_batch_size or data.train_batch_size
    results: list[RowResult] = []
    wanted = job.config.trainer.log_val_generations
    shown_places = {number * len(positions) // wanted for number in range(wanted)}
    shown: list[Rollout] = []
    loading = loader.start(job.val_rows, positions[:size])
    for end in range(size, len(positions) + size, size):
        rows, prompts = loading()
        loading = loader.start(job.val_rows, positions[end : end + size])
        rollouts = roles.start_scoring(rows, roles.generate(prompts, sampling), step)()
        dump_rollouts(job.config.trainer.validation_data_dir, step, rollouts, job, first_group=len(results))
        shown += [rollout for place, rollout in enumerate(rollouts, len(results)) if place in shown_places]
        results += map(_result, rollouts)
    return results, shown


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


def confidence_interval(values: list[float]) -> tuple[float, float]:
    """95%, for the mean over rows. Rows are the unit, since the responses to one are not independent."""
    count, mean = len(values), fmean(values)
    if set(values) <= {0, 1}:  # Wilson's interval, which stays honest near 0 and 1.
        shrink = 1 + _Z**2 / count
        centre = (mean + _Z**2 / (2 * count)) / shrink
        half = _Z * math.sqrt(mean * (1 - mean) / count + (_Z / (2 * count)) ** 2) / shrink
        return max(centre - half, 0.0), min(centre + half, 1.0)
    half = _Z * stdev(values) / math.sqrt(count) if count > 1 else math.inf
    return mean - half, mean + half


def _result(rollout: Rollout) -> RowResult:
    row, rewards = rollout.row, rollout.rewards
    numbers = [{**reward.details, **reward.parts} for reward in rewards]
    values = {name: [own[name] for own in numbers if name in own] for some in numbers for name in some}
    values["reward"] = [reward.score for reward in rewards]
    failed = any(reward.failed for reward in rewards)
    return RowResult(row.set_name, row.number, row.where, row.answer, rollout.texts, values, failed)
