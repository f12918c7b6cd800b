"""Adds up each response's rewards, and keeps count of their failures."""

import logging
from collections import Counter, defaultdict
from statistics import fmean, pstdev
from typing import Any

from conf.errors import RunFailure
from conf.schema import Config
from trainer.experience import Reward
from workers.reward.messages import FAILURE_KINDS, RewardRequest, RewardResult, RunSettings
from workers.reward.registry import RewardSpec

log = logging.getLogger(__name__)

# "Most responses" is judged on at least this many, unless every one of a batch of MIN_ALL_FAILED failed.
MIN_JUDGED, MIN_ALL_FAILED = 16, 4


def run_settings(config: Config, total_steps: int, columns: frozenset[str]) -> RunSettings:
    return RunSettings(config.data.max_response_length, config.actor_rollout_ref.rollout.n, total_steps, columns)


def summarise(rewards: list[Reward]) -> dict[str, float]:
    """The metrics under `rewards/`."""
    metrics, parts = {}, defaultdict(list)
    for name in {name for reward in rewards for name in reward.details}:
        metrics[f"{name}/mean"] = fmean(reward.details[name] for reward in rewards if name in reward.details)
    for reward in rewards:
        for label, value in reward.parts.items():
            parts[label].append(value)
    for label, values in parts.items():
        metrics |= {f"{label}/mean": fmean(values), f"{label}/std": pstdev(values)}
    return dict(sorted(metrics.items()))


class RewardAggregator:
    def __init__(self, specs: list[RewardSpec], fallback: float) -> None:
        self.specs = specs
        self.fallback = fallback
        self._counts: Counter[str] = Counter()
        self._detail_names: dict[str, set[str]] = defaultdict(set)
        self._unjudged: dict[str, list[bool]] = defaultdict(list)

    def combine(
        self, requests: list[list[RewardRequest]], outcomes: list[list[list[RewardResult]]]
    ) -> list[list[Reward]]:
        """Both by group and response; `outcomes` then by reward."""
        places = [request.problem.where for group in requests for request in group]
        by_response = [response for group in outcomes for response in group]
        for number, spec in enumerate(self.specs):
            self._watch(
                spec.label, [(where, of_all[number]) for where, of_all in zip(places, by_response, strict=True)]
            )
            self._detail_names[spec.label].update(*(self._details(of_all, number) for of_all in by_response))
        rewards = [list(map(self._add_up, group)) for group in outcomes]
        unscored = [
            where
            for where, reward in zip(places, (r for group in rewards for r in group), strict=True)
            if not reward.parts
        ]
        if unscored:
            self._counts["rewards/unscored"] += len(unscored)
            log.warning(
                "No reward applies to %d responses, such as one to %s. They score 0.", len(unscored), unscored[0]
            )
        return rewards

    def take_counts(self) -> dict[str, int]:
        """The failures since the last call, as metrics."""
        counts, self._counts = self._counts, Counter()
        return {f"rewards/failures/{kind}": 0 for kind in FAILURE_KINDS} | dict(counts)

    def state(self) -> dict[str, Any]:
        names = {label: sorted(names) for label, names in self._detail_names.items()}
        return {"detail_names": names, "unjudged": dict(self._unjudged)}

    def restore(self, state: dict[str, Any]) -> None:
        self._detail_names.update({label: set(names) for label, names in state["detail_names"].items()})
        self._unjudged.update(state["unjudged"])

    def _add_up(self, outcomes: list[RewardResult]) -> Reward:
        score, parts = 0.0, {}
        details: dict[str, float] = {}
        for number, (spec, outcome) in enumerate(zip(self.specs, outcomes, strict=True)):
            value = self.fallback if outcome.failure else outcome.value
            if value is not None:
                parts[spec.label] = value
                score += spec.weight * value
                # What a failure kept a reward from returning is 0, so that failing never raises an accuracy.
                missed = dict.fromkeys(sorted(self._detail_names[spec.label]), 0.0) if outcome.failure else {}
                # The first reward to give a name keeps it.
                details = {**self._details(outcomes, number), **missed, **details}
        return Reward(score, parts, details, failed=any(outcome.failure for outcome in outcomes))

    def _details(self, outcomes: list[RewardResult], number: int) -> dict[str, float]:
        """As in verl, a lone reward's plain number is its own accuracy."""
        outcome = outcomes[number]
        if len(outcomes) == 1 and outcome.is_plain_number and outcome.value is not None:
            return {"acc": outcome.value}
        return outcome.details

    def _watch(self, label: str, results: list[tuple[str, RewardResult]]) -> None:
        verdicts = [bool(outcome.failure) for _, outcome in results if outcome.failure or outcome.value is not None]
        recent = self._unjudged[label] = self._unjudged[label] + verdicts
        if len(recent) >= MIN_JUDGED:
            self._unjudged[label] = []
        failures = [(where, outcome) for where, outcome in results if outcome.failure]
        if not failures:
            return
        where, first = failures[0]
        if (len(recent) >= MIN_JUDGED and 2 * sum(recent) > len(recent)) or len(failures) == len(
            results
        ) >= MIN_ALL_FAILED:
            raise RunFailure(
                f"The reward {label} failed on {sum(recent)} of {len(recent)} responses. "
                f"On one to {where}:\n{first.message}"
            )
        kinds = Counter(outcome.failure for _, outcome in failures)
        for kind, count in kinds.items():
            self._counts.update({f"rewards/failures/{kind}": count, f"rewards/{label}/failures/{kind}": count})
        log.warning(
            "The reward %s failed on %d responses (%s), and gives them %g. On one to %s: %s",
            *(label, len(failures), ", ".join(f"{count} {kind}" for kind, count in kinds.items()), self.fallback),
            *(where, first.message.strip().splitlines()[-1]),
        )
