"""Combines the reward functions' results into one score for each response, and counts their failures."""

import logging
from collections import Counter, defaultdict
from statistics import fmean
from typing import Any

from conf.errors import RunFailure
from trainer.experience import Reward
from workers.reward.messages import FAILURE_KINDS, RewardResult
from workers.reward.registry import RewardSpec

log = logging.getLogger(__name__)

MIN_WINDOW = 16  # A reward ends the run if it fails on most of a window of at least this many responses,
MIN_ALL_FAILED = 4  # or on every response of a batch of at least this many.
MIN_WAIT_S = 1.0  # A step that waits less for its rewards gets no advice on overlapping them.


class RewardAggregator:
    """Weighs and sums the rewards of each response.

    A reward that fails on a response gives it `fallback`. If that is None, or the reward asks a server, the response
    is marked as left out instead.
    """

    def __init__(self, specs: list[RewardSpec], fallback: float | None) -> None:
        self.specs = specs
        self.fallback = fallback
        self._counts: Counter[str] = Counter()
        self._detail_names: dict[str, set[str]] = defaultdict(set)  # The extra numbers that each reward has returned.
        self._window: dict[str, list[bool]] = defaultdict(list)  # Whether each reward failed on its latest responses.
        self._events: dict[str, list[bool]] = defaultdict(list)
        self._advised: set[str] = set()

    def combine(
        self,
        locations: list[str],
        results: list[list[list[RewardResult]]],
        waited_s: float = 0.0,
        judged_together: int = 0,
    ) -> list[list[Reward]]:
        """Returns a reward for each group and response.

        `results` is indexed by group, response and reward function. `locations` names each group's row, for messages.
        `waited_s` is how long the step has waited for these results. Failures end the run only by their share of at
        least `judged_together` responses, which may come in several calls.
        """
        responses = [(where, response) for where, group in zip(locations, results, strict=True) for response in group]
        for index, spec in enumerate(self.specs):
            own_results = [response[index] for _, response in responses]
            located = [(where, response[index]) for where, response in responses]
            self._check_failures(spec.label, located, judged_together)
            self._count_calls(spec.label, own_results)
            self._advise_on_blocking(spec.label, own_results, waited_s)
            self._detail_names[spec.label].update(*(self._details(response, index) for _, response in responses))
        rewards = [list(map(self._weighted_sum, group)) for group in results]
        unscored = [
            where
            for where, group in zip(locations, rewards, strict=True)
            for reward in group
            if not reward.parts and not reward.failed
        ]
        if unscored:
            self._counts["rewards/unscored"] += len(unscored)
            log.warning(
                "No reward applies to %d responses, such as one to %s. They score 0.", len(unscored), unscored[0]
            )
        return rewards

    @property
    def detail_names(self) -> list[str]:
        """The names of the extra numbers that the rewards have returned so far."""
        return sorted(set().union(*self._detail_names.values()))

    def take_counts(self) -> dict[str, int]:
        """Returns the failure counts since the last call, by metric name."""
        counts, self._counts = self._counts, Counter()
        return {f"rewards/failures/{kind}": 0 for kind in FAILURE_KINDS} | dict(counts)

    def take_shares(self) -> dict[str, float]:
        """Returns the share of each event, such as a judge's cache hits, since the last call, by metric name."""
        events, self._events = self._events, defaultdict(list)
        return {name: fmean(values) for name, values in events.items()}

    def state_dict(self) -> dict[str, Any]:
        names = {label: sorted(names) for label, names in self._detail_names.items()}
        return {"detail_names": names, "unjudged": dict(self._window)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._detail_names.update({label: set(names) for label, names in state["detail_names"].items()})
        self._window.update(state["unjudged"])

    def _weighted_sum(self, results: list[RewardResult]) -> Reward:
        score, parts, left_out = 0.0, {}, False
        details: dict[str, float] = {}
        for index, (spec, result) in enumerate(zip(self.specs, results, strict=True)):
            value = self._fallback_for(result) if result.failure else result.value
            if value is not None:
                parts[spec.label] = value
                score += spec.weight * value
                # A failed reward's usual extra numbers count as 0, so that failing never raises an accuracy.
                missed = dict.fromkeys(sorted(self._detail_names[spec.label]), 0.0) if result.failure else {}
                # If two rewards return the same name, the first one's value is kept.
                details = {**self._details(results, index), **missed, **details}
            elif result.failure and spec.weight:
                left_out = True
        reasoning = {
            spec.label: item.reasoning for spec, item in zip(self.specs, results, strict=True) if item.reasoning
        }
        return Reward(score, parts, details, any(result.failure for result in results), left_out, reasoning)

    def _fallback_for(self, result: RewardResult) -> float | None:
        return self.fallback if result.has_fallback else None

    def _details(self, results: list[RewardResult], index: int) -> dict[str, float]:
        """Returns one reward's extra numbers, with `acc` added if the reward gives an accuracy by another name.

        That is its `accuracy` entry, or its score if `is_accuracy`. As in verl, a plain number from the only
        reward is also `acc`.
        """
        result = results[index]
        if result.value is None:
            return result.details
        if "accuracy" in result.details:
            return {"acc": result.details["accuracy"], **result.details}
        if (len(results) == 1 and result.is_plain_number) or self.specs[index].is_accuracy:
            return {"acc": result.value, **result.details}
        return result.details

    def _count_calls(self, label: str, results: list[RewardResult]) -> None:
        """Records one reward's events, and counts the responses for which it was called again."""
        for result in results:
            for name, happened in result.events.items():
                self._events[f"rewards/{label}/{name}"].append(happened)
        if retries := sum(result.was_called_again for result in results):
            self._counts.update({"rewards/retries": retries, f"rewards/{label}/retries": retries})
            log.warning(
                "The reward %s was called again for %d responses: it hung, crashed or raised while it held several, "
                "so they were retried apart.",
                *(label, retries),
            )

    def _advise_on_blocking(self, label: str, results: list[RewardResult], waited_s: float) -> None:
        """Warns once if the step waited for a reward that itself mostly waited, one call at a time."""
        blocked_s = sum(result.blocked_s for result in results)
        if label not in self._advised and waited_s >= MIN_WAIT_S and 2 * blocked_s > waited_s:
            self._advised.add(label)
            log.warning(
                "The step waited %.1f s for its rewards, and the reward %s mostly sat waiting, one call at a time. "
                "If it is thread-safe, set reward.max_concurrent=32 to overlap its calls.",
                *(waited_s, label),
            )

    def _check_failures(self, label: str, results: list[tuple[str, RewardResult]], judged_together: int) -> None:
        """Counts and logs one reward's failures on a batch, and ends the run if there are too many."""
        failed = [bool(result.failure) for _, result in results if result.failure or result.value is not None]
        window = self._window[label] + failed
        is_full = len(window) >= max(MIN_WINDOW, judged_together)
        self._window[label] = [] if is_full else window
        failures = [(where, result) for where, result in results if result.failure]
        if not failures:
            return
        where, first = failures[0]
        all_failed = len(failures) == len(results) >= max(MIN_ALL_FAILED, judged_together)
        if all_failed or (is_full and 2 * sum(window) > len(window)):
            raise RunFailure(
                f"The reward {label} failed on {sum(window)} of {len(window)} responses. "
                f"On one to {where}:\n{first.message}"
            )
        kinds = Counter(result.failure for _, result in failures)
        for kind, count in kinds.items():
            self._counts.update({f"rewards/failures/{kind}": count, f"rewards/{label}/failures/{kind}": count})
        fallback = self._fallback_for(first)
        outcome = "they are left out" if fallback is None else f"gives them {fallback:g}"
        log.warning(
            "The reward %s failed on %d responses (%s), and %s. On one to %s: %s",
            *(label, len(failures), ", ".join(f"{count} {kind}" for kind, count in kinds.items()), outcome),
            *(where, first.message.strip().splitlines()[-1]),
        )
